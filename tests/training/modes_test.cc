// Dropout, evaluation, inference, and a model's own loss.
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/training.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

constexpr int64_t kOddBatch = 7;

std::vector<TestLayout> ModeLayouts() {
  return {{{1, 1}, {1, 1}},
          {{1, 4}, {1, 2, {}, Sharding::kTensor}},
          {{2, 2}, {2, 3, {}, Sharding::kZero3, Recompute::kAll}},
          {{2, 1}, {4, 4, Schedule::kZeroBubbleV}}};
}

Graph Network(double dropout_rate) {
  Graph graph;
  Value x = graph.Input("x", {DType::kFloat32, {kOddBatch, 3, 8}});
  for (const char* name : {"a", "b", "c"})
    x = Dropout(Tanh(Linear(x, graph.Weight(name, {8, 8}, {0, 0.5}))), dropout_rate);
  graph.Output("y", x);
  return graph;
}

NamedTensors RandomBatch(const Graph& graph, std::mt19937& random) {
  NamedTensors batch;
  for (const InputEntry& input : ModuleOf(graph).tables().inputs) {
    if (input.description.is_setting()) continue;
    batch[input.description.name()] =
        RandomArray(ModuleOf(graph).value(input.value).type, random).ToTensor();
  }
  return batch;
}

TEST(Dropout, EveryLayoutAndRecomputationDrawsTheSameMasks) {
  std::vector<TestLayout> layouts = ModeLayouts();
  layouts.push_back(
      {{1, 6}, {.stages = 1, .microbatches = 2, .recompute = Recompute::kAll}, 0, /*scramble=*/3});
  ExpectAsUnsplit({{Network(0.3), CrossEntropy{}, Sgd{.lr = 0.1}}}, layouts);
}

// With ones for x and w and a rate of 1, a step leaves 1 - 2 (mask a + 2 mask b) in w.
TEST(Dropout, TheGradientHasTheMaskWhichDiffersByLayerAndStep) {
  constexpr int64_t kWidth = 4000;
  Graph graph;
  const Value product =
      graph.Input("x", {DType::kFloat32, {1, kWidth}}) * graph.Weight("w", {kWidth}, {.mean = 1});
  graph.Output("loss", SumAll(Dropout(product, 0.5) + Dropout(product, 0.5) * 2));
  ASSERT_OK_AND_ASSIGN(const Plan plan,
                       Compile({graph, ModelLoss{}, Sgd{.lr = 1}}, VirtualMesh::Local({}).value(),
                               {.recompute = Recompute::kAll}));
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan));
  const NamedTensors batch = {{"x", Tensor::Floats({1, kWidth}, std::vector<float>(kWidth, 1))}};
  const double loss = job.Step(batch).value().loss;
  const Array once(job.Weights().value().at("w"));
  ASSERT_OK(job.Step(batch));
  const Array twice(job.Weights().value().at("w"));
  std::map<double, int> counts;
  double gradient_sum = 0;
  int repeats = 0;
  for (int64_t i = 0; i < kWidth; ++i) {
    ++counts[1 - once[i]];
    gradient_sum += 1 - once[i];
    repeats += 1 - once[i] == once[i] - twice[i] ? 1 : 0;
  }
  EXPECT_EQ(gradient_sum, loss);
  for (double gradient : {0, 2, 4, 6}) EXPECT_NEAR(counts[gradient], kWidth / 4.0, 120);
  EXPECT_NEAR(repeats, kWidth / 4.0, 120);
}

TEST(Evaluation, GivesTheLossWithoutDropoutAndChangesNothing) {
  std::mt19937 random(1);
  NamedTensors batch = RandomBatch(Network(0), random);
  batch["labels"] = RandomArray({DType::kInt64, {kOddBatch, 3}}, random).ToTensor();
  batch["labels"].elements<int64_t>()[4] = -100;
  const double want = Launch(Compile({Network(0)}, VirtualMesh::Local({}).value()).value())
                          .value()
                          .Step(batch)
                          .value()
                          .loss;
  for (const TestLayout& layout : ModeLayouts()) {
    SCOPED_TRACE(layout.ToString());
    ASSERT_OK_AND_ASSIGN(
        const Plan plan,
        Compile({Network(0.5)}, VirtualMesh::Local(layout.mesh).value(), layout.parallelism));
    ASSERT_OK_AND_ASSIGN(Job job, Launch(plan));
    ASSERT_OK_AND_ASSIGN(const Evaluation evaluation, job.Evaluate(batch));
    EXPECT_NEAR(evaluation.loss, want, 1e-5);
    EXPECT_EQ(evaluation.count, kOddBatch * 3 - 1);
    EXPECT_EQ(job.Step(batch).value().loss, Launch(plan).value().Step(batch).value().loss);
    EXPECT_LT(job.Evaluate(batch).value().loss, want);
  }
}

// `add_outputs` is given the network's input and output.
void ExpectToInfer(const std::function<void(Graph&, Value, Value)>& add_outputs,
                   const std::vector<TestLayout>& layouts) {
  std::mt19937 random(2);
  const auto build = [&](double dropout_rate) {
    Graph graph = Network(dropout_rate);
    Module& module = ModuleOf(graph);
    add_outputs(graph, module.Handle(module.tables().inputs[0].value),
                module.Handle(module.tables().outputs[0].value));
    return graph;
  };
  const Graph plain = build(0);
  const NamedTensors batch = RandomBatch(plain, random);
  NamedArrays sources = {{"x", Array(batch.at("x"))}};
  LaunchOptions options;
  for (const char* name : {"a", "b", "c"})
    options.weights[name] =
        (sources[name] = RandomArray({DType::kFloat32, {8, 8}}, random)).ToTensor();
  Evaluator reference = ReferenceEvaluator(ModuleOf(plain), sources);
  for (const TestLayout& layout : layouts) {
    ASSERT_OK_AND_ASSIGN(const Plan plan,
                         CompileInference({build(0.5)}, VirtualMesh::Local(layout.mesh).value(),
                                          layout.parallelism));
    ASSERT_OK_AND_ASSIGN(const NamedTensors got, Launch(plan, options).value().Infer(batch));
    for (const auto& [name, value] : ModuleOf(plain).tables().outputs) {
      EXPECT_THAT(
          Array(got.at(name)).values,
          testing::Pointwise(testing::DoubleNear(2e-5), reference.Evaluate(value).value().values))
          << name << ", " << layout.ToString();
    }
  }
}

TEST(Inference, GivesEveryKindOfOutputWithoutDropout) {
  ExpectToInfer(
      [](Graph& graph, Value x, Value y) {
        graph.Output("again", y);
        graph.Output("signs", Less(x, ScalarLike(x, 0)));
        graph.Output("total", Mean(y, {0}));
      },
      {{{1, 1}},
       {{1, 4}, {1, 2, {}, Sharding::kTensor}},
       {{2, 2}, {2, 3, {}, Sharding::kZero3}},
       {{2, 1}, {4, 4}}});
}

TEST(Inference, AnOutputWhoseRowsAreNotFirstKeepsTheBatchWhole) {
  ExpectToInfer(
      [](Graph& graph, Value /*x*/, Value y) { graph.Output("swapped", SwapAxes(y, 0, 1)); },
      {{{2, 2}, {2}}});
}

TEST(ModelLoss, MayHaveTermsFromSeveralStagesAndFromWeightsAlone) {
  Graph graph;
  const Value weight = graph.Weight("a", {8, 8}, {});
  const Value hidden = graph.Name(
      "hidden", Tanh(Linear(graph.Input("x", {DType::kFloat32, {kOddBatch, 8}}), weight)));
  const Value early = SumAll(hidden * hidden);
  const Value y =
      Linear(Tanh(Linear(hidden, graph.Weight("b", {8, 8}, {}))), graph.Weight("c", {8, 8}, {}));
  graph.Output("loss", early * 0.01 + SumAll(y * y) * 0.02 + SumAll(weight * weight) * 0.03);
  ExpectAsUnsplit({{graph, ModelLoss{}, Sgd{.lr = 0.1}}}, ModeLayouts());
  EXPECT_TRUE(IsRefused(BuildTrainingStep({Network(0), ModelLoss{}}), "a single float"));
}

}  // namespace
}  // namespace pipeshard
