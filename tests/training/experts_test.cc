// A mixture of experts trains as the unsplit one does.
#include <map>
#include <set>

#include "pipeshard/compiler/llama.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/plan_access.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

// Four devices leave one without an expert.
TEST(Experts, AnySplitEqualsUnsplit) {
  using enum Sharding;
  const LlamaConfig config = {
      .layers = 2, .hidden = 8, .heads = 2, .ffn = 6, .seq = 6, .vocab = 11, .experts = 3};
  std::vector<TestLayout> layouts = {
      {{1, 4}, {.stages = 1, .sharding = kExpert}},
      {{2, 2},
       {.stages = 2,
        .microbatches = 3,
        .schedule = Schedule::kZeroBubbleH1,
        .sharding = kExpert,
        .recompute = Recompute::kAll}},
      {{1, 8}, {.microbatches = 1, .axes = {{kZero3, 2}, {kExpert, 2}, {kContext, 2}}}},
      {{1, 4},
       {.microbatches = 2, .axes = {{kExpert, 2}, {kTensor, 2}}},
       0,
       {},
       /*is_lowered_for_gpus=*/true}};
  for (unsigned seed = 0; seed < 6; ++seed)
    layouts.push_back({{1, 4}, {.microbatches = 2, .meshes = {{2, 2}}}, 0, seed});
  ExpectAsUnsplit(
      {{BuildLlama(config, 4).value(), NextToken{}, Sgd{.lr = 0.01}, /*clip_norm=*/0.5}}, layouts);
}

// The widths of the rows that the forward and backward passes of a plan send, by kind.
std::map<proto::Collective::Kind, std::set<int64_t>> TrafficOf(const Plan& plan) {
  std::map<proto::Collective::Kind, std::set<int64_t>> widths;
  for (const proto::Task& task : PlanAccess::Message(plan).tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      if (kernel.has_collective() && kernel.inputs(0).type() == proto::FLOAT32)
        widths[kernel.collective().kind()].insert(*kernel.inputs(0).shape().rbegin());
    }
  }
  return widths;
}

TEST(Experts, TokensTakeAnAllToAllOverSlowLinks) {
  using enum Sharding;
  for (const int top_k : {1, 2}) {
    const LlamaConfig config = {.layers = 2,
                                .hidden = 8,
                                .heads = 2,
                                .ffn = 6,
                                .seq = 8,
                                .vocab = 11,
                                .experts = 5,
                                .top_k = top_k};
    const Training training = {BuildLlama(config, 7).value(), NextToken{}, Sgd{.lr = 0.01}};
    std::vector<TestLayout> layouts = {
        {{3, 1}, {.stages = 1, .microbatches = 2, .sharding = kExpert}},
        {{1, 6}, {.stages = 1, .microbatches = 2, .sharding = kExpert}},
        {{1, 4},
         {.stages = 2,
          .microbatches = 2,
          .schedule = Schedule::kZeroBubbleH1,
          .sharding = kExpert,
          .recompute = Recompute::kAll}},
        {{1, 8}, {.microbatches = 1, .axes = {{kData, 2}, {kExpert, 2}, {kContext, 2}}}},
        {{1, 4}, {.microbatches = 1, .axes = {{kTensor, 2}, {kExpert, 2}}}}};
    for (TestLayout& layout : layouts) {
      layout.has_slow_links = true;
      EXPECT_TRUE(TrafficOf(PlanFor(training, layout).value())
                      .contains(proto::Collective::COUNTED_ALL_TO_ALL))
          << layout.ToString();
    }
    ExpectAsUnsplit({training}, layouts);
  }
}

// No other tensor has a size that 13 divides.
TEST(Experts, NothingTravelsBetweenTheirProducts) {
  const LlamaConfig config = {
      .layers = 1, .hidden = 8, .heads = 2, .ffn = 13, .seq = 4, .vocab = 11, .experts = 4};
  const auto traffic =
      TrafficOf(PlanFor({BuildLlama(config, 2).value(), NextToken{}},
                        {{1, 2}, {.stages = 1, .microbatches = 1, .sharding = Sharding::kExpert}})
                    .value());
  EXPECT_TRUE(traffic.contains(proto::Collective::ALL_GATHER));
  for (const auto& [kind, widths] : traffic) {
    for (const int64_t width : widths) EXPECT_NE(width % 13, 0) << kind;
  }
}

// Zeros stand in the rows of other devices' experts, and the logarithm of their size is not finite.
TEST(Experts, AnActivationThatZerosWouldSpoilGetsWholeRows) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, 3}});
  const Value experts = SortedPlaces(MatMul(x, graph.Weight("router", {3, 4}, {})), 1, 2, true);
  const Value hidden =
      RoutedProduct(Reshape(x, {4, 1, 3}), graph.Weight("up", {4, 3, 5}, {}), experts, false);
  const Value y =
      RoutedProduct(Log(hidden * hidden), graph.Weight("down", {4, 5, 2}, {}), experts, true);
  graph.Output("y", Reshape(y, {4, 2}));
  ExpectAsUnsplit({{graph, MeanSquaredError{}, Sgd{.lr = 1e-4}}},
                  {{{1, 2}, {.stages = 1, .sharding = Sharding::kExpert}}});
}

TEST(Experts, EveryLayoutReportsTheSameLoad) {
  const LlamaConfig config = {
      .layers = 2, .hidden = 8, .heads = 2, .ffn = 6, .seq = 6, .vocab = 11, .experts = 3};
  const TrainingCase counted = {
      {.model = BuildLlama(config, 4).value(), .loss = NextToken{}, .reports_expert_load = true}};
  const auto load = Train(counted, {{1, 1}, {}}).value().steps[0].expert_load;
  ASSERT_EQ(load.size(), 2);
  const std::vector<int64_t>& first = load.at("model.layers.0.mlp.experts");
  EXPECT_EQ(first.at(0) + first.at(1) + first.at(2), 4 * 6 * 2);
  const TestLayout split = {{2, 2},
                            {.stages = 2, .microbatches = 2, .sharding = Sharding::kExpert}};
  EXPECT_EQ(Train(counted, split).value().steps[0].expert_load, load);
}

TEST(Experts, ADenseModelHasNoneToSplit) {
  EXPECT_TRUE(
      IsRefused(Train({{BuildLlama({}, 2).value()}}, {{1, 2}, {.sharding = Sharding::kExpert}}),
                "no mixture"));
}

}  // namespace
}  // namespace pipeshard
