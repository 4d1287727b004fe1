// A sequence that is split over devices trains as the unsplit one does.
#include "pipeshard/compiler/llama.h"
#include "pipeshard/compiler/ops/internal.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

using enum Sharding;

TestLayout WithAxes(const std::vector<MeshAxis>& axes, int stages = 1,
                    std::optional<unsigned> scramble = {}) {
  int devices = 1;
  for (const MeshAxis& axis : axes) devices *= axis.size;
  return {{stages, devices}, {.stages = stages, .microbatches = stages, .axes = axes}, 0, scramble};
}

// The planner's choice for a few meshes, and random ones, which move splits by all-to-all too.
std::vector<TestLayout> ContextLayouts() {
  std::vector layouts = {WithAxes({{kContext, 2}}), WithAxes({{kContext, 3}}, /*stages=*/2),
                         WithAxes({{kZero3, 2}, {kContext, 2}, {kTensor, 2}})};
  layouts.push_back(WithAxes({{kContext, 2}}));
  layouts.back().is_lowered_for_gpus = true;
  for (unsigned seed = 0; seed < 3; ++seed) {
    layouts.push_back(WithAxes({{kContext, 2 + static_cast<int>(seed)}}, 1, seed));
    layouts.push_back(
        WithAxes({{kTensor, 2}, {kData, 1 + static_cast<int>(seed % 2)}, {kContext, 2}}, 1, seed));
  }
  return layouts;
}

// The lengths are one period, and four. Random padding leaves some queries without a key.
TEST(ContextParallelism, LlamaKeepsItsPositionsAndShiftedLabels) {
  for (const int64_t length : {7, 64}) {
    const LlamaConfig config = {.layers = 2,
                                .hidden = 16,
                                .heads = 4,
                                .kv_heads = 2,
                                .ffn = 8,
                                .seq = length,
                                .vocab = 11,
                                .mask = 1};
    ExpectAsUnsplit({{BuildLlama(config, 4).value(), NextToken{}, Sgd{.lr = 0.01}}},
                    ContextLayouts());
  }
}

TEST(ContextParallelism, MasksDropoutSinksAndNeighboursStayRight) {
  constexpr int64_t kLength = 16;
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, kLength, 8}});
  const Value document =
      CumSum(graph.Input("starts", {DType::kInt64, {4, kLength}}), 1, /*reverse=*/false);
  const Value position = Iota(ModuleOf(graph), {kLength});
  const Value mask =
      Minimum(Equal(Reshape(document, {4, 1, kLength, 1}), Reshape(document, {4, 1, 1, kLength})),
              Less(Reshape(position, {kLength, 1}), position + 3));
  const auto project = [&](const std::string& name, Value input) {
    return Linear(input, graph.Weight(name, {8, 8}, {}));
  };
  const auto heads = [&](const std::string& name) {
    return SwapAxes(Reshape(project(name, x), {4, kLength, 2, 4}), 1, 2);
  };
  const Value attended = Attention(heads("q"), heads("k"), heads("v"),
                                   {.causal = true,
                                    .mask = mask,
                                    .soft_cap = 2,
                                    .sinks = graph.Weight("sinks", {2}, {}),
                                    .dropout = 0.25});
  const Value y = Reshape(SwapAxes(attended, 1, 2), x.shape());
  const Value earlier = Concat({Slice(x, 1, 0, 1), Slice(y, 1, 0, kLength - 1)}, 1);
  graph.Output("y", project("out", y + Tanh(earlier)));
  ExpectAsUnsplit({{graph, MeanSquaredError{}, Sgd{.lr = 0.01}}}, ContextLayouts());
}

}  // namespace
}  // namespace pipeshard
