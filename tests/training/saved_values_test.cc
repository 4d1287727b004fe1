// What a backward pass makes again, or finds in another form, gives the same gradients.
#include "pipeshard/compiler/ops.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

Value Adapted(Graph& graph, const std::string& name, Value x, int64_t width) {
  const Value thin = Linear(x, graph.Weight(name + ".a", {2, x.dim(-1)}, {}));
  return Linear(x, graph.Weight(name, {width, x.dim(-1)}, {})) +
         Linear(thin, graph.Weight(name + ".b", {width, 2}, {})) * 0.3;
}

// Only values of 64 KiB are made again, so each device needs that many rows.
TEST(SavedValues, LargeBlocksWithAdaptersTrainAsUnsplit) {
  constexpr int64_t kWidth = 8;
  Graph graph;
  Value x = graph.Input("x", {DType::kFloat32, {4, 1024, kWidth}});
  for (const std::string layer : {"0", "1"}) {
    const Value normed = LayerNorm(x, graph.Weight(layer + ".scale", {kWidth}, {}),
                                   graph.Weight(layer + ".bias", {kWidth}, {}), 1e-5);
    const Value gated = Tanh(Adapted(graph, layer + ".gate", normed, kWidth)) *
                        Adapted(graph, layer + ".up", normed, kWidth);
    x = x + Adapted(graph, layer + ".down", Dropout(gated, 0.25), kWidth);
  }
  graph.Output("loss", Mean(x * x, {0, 1, 2}));
  ExpectAsUnsplit({{graph, ModelLoss{}, Sgd{.lr = 0.01}}, {}, /*steps=*/1},
                  {{{1, 1}, {.microbatches = 1}},
                   {{1, 2}, {.stages = 1, .microbatches = 1, .sharding = Sharding::kZero1}},
                   {{1, 2}, {.stages = 1, .microbatches = 1, .sharding = Sharding::kZero3}},
                   {{2, 1}, {.stages = 2, .microbatches = 2, .schedule = Schedule::kGPipe}}});
}

TEST(SavedValues, ScaledProductsTrainAsUnsplit) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, 3, 2}});
  const auto widened = [&](const std::string& name) {
    return Linear(x, graph.Weight(name, {8, 2}, {}));
  };
  const Value shared = widened("shared");
  const Value y = widened("divided") / ScalarLike(x, 4) + shared * 2 + Tanh(shared) +
                  widened("twice") * -3 * 0.5;
  graph.Output("loss", Mean(y * y, {0, 1, 2}));
  ExpectAsUnsplit({{graph, ModelLoss{}, Sgd{.lr = 0.01}}},
                  {{{1, 1}, {.microbatches = 1}}, {{1, 2}, {.stages = 1}, 0, 1}});
}

}  // namespace
}  // namespace pipeshard
