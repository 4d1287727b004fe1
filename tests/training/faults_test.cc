// Mistakes that other systems have shipped, each with a small input and the right value.
#include <cmath>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/plan/query/plan_access.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

constexpr Schedule kGPipe = Schedule::kGPipe;

Array Floats(const Shape& shape, const std::vector<float>& values) {
  return Array(Tensor::Floats(shape, values));
}

Value Layer(Graph& graph, Value x, const std::string& name) {
  return Tanh(Linear(x, graph.Weight(name, {x.dim(-1), x.dim(-1)}, {})));
}

// Equal layers, of which the last one adds the first one's output.
TrainingCase Stack(int layers, int64_t batch) {
  Graph graph;
  const Value first = Layer(graph, graph.Input("x", {DType::kFloat32, {batch, 6}}), "layer0");
  Value x = first;
  for (int i = 1; i < layers; ++i) x = Layer(graph, x, absl::StrCat("layer", i));
  graph.Output("y", x + first);
  return {{graph, MeanSquaredError{}, Sgd{.lr = 0.1}}};
}

// The stages that hold each weight.
std::vector<std::vector<int>> Holders(const Training& training, const TestLayout& layout) {
  const Plan plan = Compile(training, *VirtualMesh::Local(layout.mesh), layout.parallelism).value();
  std::vector<std::vector<int>> holders;
  for (const proto::State& state : PlanAccess::Message(plan).state()) {
    if (state.kind() != proto::State::TRAINED_WEIGHT) continue;
    holders.emplace_back();
    for (const proto::Location& location : state.locations())
      holders.back().push_back(location.mesh());
  }
  return holders;
}

float WeightOf(const Outcome& outcome, const std::string& name) {
  return outcome.weights.at(name).elements<float>()[0];
}

TEST(Faults, TheGradientsScaleDoesNotDependOnMicrobatching) {
  for (int stages : {1, 2}) {
    for (int microbatches : {1, 2, 4}) {
      ExpectAsUnsplit(Stack(2, 4), {{{stages, 1}, {stages, microbatches}}});
    }
  }
}

// Logits that are the input, so that each label's loss can be chosen.
TrainingCase GivenLogits(const std::vector<int64_t>& labels) {
  Graph graph;
  graph.Output("y", graph.Input("x", {DType::kFloat32, {2, 3, 2}}) * graph.Weight("w", {}, {}));
  const float costs_four = std::log(std::expm1(4.0F));
  return {{graph, CrossEntropy{}, AdamW{.lr = 0.1, .weight_decay = 0.1}},
          {{"x", Floats({2, 3, 2}, {0, costs_four, 0, 0, 0, 0, 50, 0, 50, 0, 50, 0})},
           {"labels", Array(Tensor::Integers({2, 3}, labels))},
           {"w", Floats({}, {1})}},
          /*steps=*/1};
}

TEST(Faults, TheLossIsNotAMeanOfMeans) {
  for (const TestLayout& layout : {TestLayout{{1, 1}, {1, 2}}, TestLayout{{2, 1}, {1, 1}}}) {
    ASSERT_OK_AND_ASSIGN(const Outcome outcome,
                         Train(GivenLogits({0, -100, -100, 0, 0, 0}), layout));
    EXPECT_NEAR(outcome.steps[0].loss, 1, 1e-6);
  }
}

TEST(Faults, AStepWithoutLabelsChangesNothing) {
  ASSERT_OK_AND_ASSIGN(const Outcome outcome,
                       Train(GivenLogits(std::vector<int64_t>(6, -100)), {{2, 1}, {2, 2}}));
  EXPECT_EQ(outcome.steps[0].loss, 0);
  EXPECT_TRUE(outcome.steps[0].skipped);
  EXPECT_EQ(WeightOf(outcome, "w"), 1);
}

TEST(Faults, AStepThatIsNotFiniteChangesNothingOnAnyStage) {
  TrainingCase poisoned = Stack(2, 4);
  poisoned.given = {{"labels", Array(TensorType{DType::kFloat32, {4, 6}})},
                    {"layer0", Floats({6, 6}, std::vector(36, 0.25F))}};
  poisoned.given["labels"][5] = INFINITY;
  ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(poisoned, {{2, 2}, {2, 2}}));
  EXPECT_TRUE(outcome.steps[1].skipped);
  EXPECT_EQ(WeightOf(outcome, "layer0"), 0.25F);
}

// y = b·(a·x) at x = 1, with labels for which the loss has the slope 1 in y. Two costly products
// with the identity put the cut between the weights. Without `b`, `a` is used twice.
TrainingCase TwoProducts(float a, std::optional<float> b) {
  constexpr int64_t kWidth = 128;
  Graph graph;
  Array identity(TensorType{DType::kFloat32, {kWidth, kWidth}});
  for (int64_t i = 0; i < kWidth; ++i) identity[i * kWidth + i] = 1;
  const Value unit = graph.Constant(identity.ToTensor());
  const Value x = graph.Input("x", {DType::kFloat32, {2, kWidth}});
  const Value first = graph.Weight("a", {}, {});
  graph.Output("y", MatMul(graph.Name("middle", MatMul(x * first, unit)), unit) *
                        (b ? graph.Weight("b", {}, {}) : first));
  const auto all = [](float value) { return Floats({2, kWidth}, std::vector(2 * kWidth, value)); };
  return {{graph, MeanSquaredError{}, Sgd{.lr = 0.01}},
          {{"x", all(1)},
           {"labels", all(a * b.value_or(a) - 0.5F)},
           {"a", Floats({}, {a})},
           {"b", Floats({}, {b.value_or(0)})}}};
}

TEST(Faults, TiedWeightsCountOnceAndStayEqual) {
  TrainingCase tied = TwoProducts(2, std::nullopt);
  tied.steps = 4;
  const TestLayout layout = {{2, 2}, {.microbatches = 1, .stage_ends = {"middle"}}};
  ASSERT_EQ(Holders(tied.training, layout), (std::vector<std::vector<int>>{{0, 1}}));
  ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(tied, layout));
  EXPECT_EQ(outcome.steps[0].grad_norm, 4);
  // Each later loss is a product of both stages' copies.
  ExpectAsUnsplit(tied, {layout});
}

TEST(Faults, StagesClipByTheGlobalNorm) {
  TrainingCase clipped = TwoProducts(4, 3);
  clipped.training.optimizer = Sgd{.lr = 1};
  clipped.training.clip_norm = 1;
  clipped.steps = 1;
  const TestLayout layout = {{2, 1}, {2, 2}};
  ASSERT_EQ(Holders(clipped.training, layout), (std::vector<std::vector<int>>{{0}, {1}}));
  ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(clipped, layout));
  EXPECT_EQ(outcome.steps[0].grad_norm, 5);
  EXPECT_NEAR(WeightOf(outcome, "a"), 4 - 0.6, 1e-6);
  EXPECT_NEAR(WeightOf(outcome, "b"), 3 - 0.8, 1e-6);
}

TEST(Faults, ValuesSkipStagesAndTheLastMicrobatchMayBeShort) {
  const TrainingCase stack = Stack(6, 8);
  const TestLayout layout = {{3, 1}, {3, 3}};
  const Plan plan = *Compile(stack.training, *VirtualMesh::Local(layout.mesh), layout.parallelism);
  EXPECT_TRUE(
      std::ranges::any_of(PlanAccess::Message(plan).groups(), [](const proto::Group& group) {
        return group.meshes_size() == 2 && group.meshes(0) == 0 && group.meshes(1) == 2;
      }));
  ExpectAsUnsplit(stack, {layout, {{1, 3}, {3, 3, kGPipe}}});
}

TEST(Faults, ValuesCrossStagesWithoutAGradient) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, 6}});
  const Value frozen = Layer(graph, Layer(graph, x, "frozen0"), "frozen1");
  const Value seen = Less(frozen, ScalarLike(x, 0));
  const Value ids = Cast(seen, DType::kInt64);
  const Value mask = Cast(seen, DType::kFloat32);
  graph.Output("y", Layer(graph, Layer(graph, frozen, "a"), "b") * mask +
                        Embedding(graph.Weight("table", {2}, {}), ids));
  graph.Output("unused", Layer(graph, frozen, "unused"));
  ExpectAsUnsplit({{graph, MeanSquaredError{}, Sgd{0.1, 0.1}, 0, "frozen"}},
                  {{{2, 1}, {2, 4}}, {{2, 2}, {4, 2}}, {{1, 6}, {6, 4}}});
}

TEST(Faults, FewMicrobatchesDoNotHang) {
  for (Schedule schedule : {Schedule::kGPipe, Schedule::k1F1B, Schedule::kInterleaved,
                            Schedule::kZeroBubbleH1, Schedule::kZeroBubbleV}) {
    for (int microbatches : {1, 2, 3})
      ExpectAsUnsplit(Stack(4, 4), {{{2, 2}, {4, microbatches, schedule}}});
  }
}

TEST(Faults, ASplitBackwardPassKeepsTwoOutputsGradientsApart) {
  Graph graph;
  const Value y = graph.Name(
      "y", Linear(graph.Input("x", {DType::kFloat32, {4, 3}}), graph.Weight("w", {6, 3}, {})));
  graph.Output("loss", SumAll(Slice(y, 1, 0, 3)) + SumAll(Slice(y, 1, 3, 6)) * 2 + 100);
  ExpectAsUnsplit(
      {{graph, ModelLoss{}, Sgd{.lr = 0.1}}},
      {{{2, 1}, {.microbatches = 2, .schedule = Schedule::kZeroBubbleH1, .stage_ends = {"y"}}},
       {{1, 1}, {1, 2, Schedule::kZeroBubbleH1}}});
}

TEST(Faults, ReplicasAreNotAddedUp) {
  Graph graph;
  const Value part =
      graph.Name("part", graph.Input("x", {DType::kFloat32, {1, 8}}) * graph.Weight("w", {8}, {}));
  graph.Output("y", Concat({part, part}, 1));
  ExpectAsUnsplit({{graph, MeanSquaredError{}, Sgd{.lr = 0.1}}},
                  {{{2, 4}, {.meshes = {{4, 2}}, .values = {{"part", {.rows = 1}}}}}});
}

TEST(Faults, AMeanOverUnequalShardsIsNotAMeanOfMeans) {
  for (const auto& [rows, mean] : {std::pair{3, 5.5}, std::pair{1, 1.5}}) {
    Graph graph;
    graph.Output("y", graph.Input("x", {DType::kFloat32, {rows, 4}}) * graph.Weight("w", {}, {}));
    Array roots(TensorType{DType::kFloat32, {rows, 4}});
    const Array zeros = roots;
    for (int64_t i = 0; i < roots.size(); ++i) roots[i] = std::sqrt(i);
    const TrainingCase squares = {{graph, MeanSquaredError{}},
                                  {{"x", roots}, {"labels", zeros}, {"w", Floats({}, {1})}}};
    const Parallelism parallelism = rows > 1 ? Parallelism{1, 1} : Parallelism{};
    ASSERT_OK_AND_ASSIGN(const Outcome outcome, Train(squares, {{1, 2}, parallelism}));
    EXPECT_NEAR(outcome.steps[0].loss, mean, 1e-6);
  }
}

TEST(Faults, DevicesWithoutRowsAddNothing) {
  ExpectAsUnsplit(Stack(2, 4), {{{2, 3}, {2, 4}}, {{1, 3}, {1, 3}}});
}

TEST(Faults, RowsThatDependOnEachOtherStillTrainInStages) {
  Graph graph;
  const Value x = Layer(graph, graph.Input("x", {DType::kFloat32, {5, 6}}), "first");
  graph.Output("y", Layer(graph, x - Mean(x, {0}), "second"));
  ExpectAsUnsplit({{graph, CrossEntropy{}, Sgd{.lr = 0.1}}}, {{{3, 1}, {3}}, {{2, 2}, {}}});
}

absl::StatusOr<NamedTensors> FirstWeights(const TestLayout& layout, uint32_t seed) {
  ASSIGN_OR_RETURN(const Graph model, BuildGpt({2, 8, 2, 4, 10}, 4));
  ASSIGN_OR_RETURN(const Plan plan,
                   Compile({model}, *VirtualMesh::Local(layout.mesh), layout.parallelism));
  ASSIGN_OR_RETURN(Job job, Launch(plan, {.seed = seed}));
  return job.Weights();
}

TEST(Faults, RandomWeightsDependOnTheSeedAndNotOnTheLayout) {
  const auto values = [](const TestLayout& layout, uint32_t seed) {
    const NamedTensors weights = FirstWeights(layout, seed).value();
    std::vector<std::vector<double>> matrices;
    for (const auto& [name, weight] : weights) {
      if (weight.shape() == Shape{8, 8}) matrices.push_back(Array(weight).values);
    }
    return matrices;
  };
  const auto one_device = values({{1, 1}, {}}, 5);
  ASSERT_EQ(one_device.size(), 2);
  EXPECT_NE(one_device[0], one_device[1]);
  EXPECT_EQ(values({{2, 1}, {2}}, 5), one_device);
  EXPECT_EQ(values({{2, 2}, {2}}, 5), one_device);
  EXPECT_NE(values({{1, 1}, {}}, 6), one_device);
}

TEST(Faults, EveryRunGivesTheSameBits) {
  TrainingCase stack = Stack(4, 9);
  stack.training.optimizer = AdamW{};
  ASSERT_OK_AND_ASSIGN(const Outcome first, Train(stack, {{2, 3}, {2, 3}}));
  ASSERT_OK_AND_ASSIGN(const Outcome second, Train(stack, {{2, 3}, {2, 3}}));
  for (const auto& [name, weight] : first.weights) {
    EXPECT_EQ(Array(weight).values, Array(second.weights.at(name)).values) << name;
  }
}

}  // namespace
}  // namespace pipeshard
