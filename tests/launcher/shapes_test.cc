// Batches of other shapes than the plan's, and steps over several of them.
#include <cstdlib>
#include <random>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/plan_source.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

constexpr GptConfig kShapesGpt = {.layers = 4, .hidden = 16, .heads = 4, .seq = 8, .vocab = 21};
constexpr int64_t kWholeRows = 16;

NamedTensors RandomTokens(int64_t rows, int64_t length, std::mt19937& random) {
  std::vector<int64_t> tokens(rows * length);
  for (int64_t& token : tokens) token = static_cast<int64_t>(random() % kShapesGpt.vocab);
  return {{"input_ids", Tensor::Integers({rows, length}, tokens)}};
}

// The rows of all the batches in one of a fixed shape. A causal model gives it their loss.
NamedTensors PaddedTogether(const std::vector<NamedTensors>& batches) {
  std::vector<int64_t> tokens(kWholeRows * kShapesGpt.seq, 0);
  std::vector<int64_t> labels(tokens.size(), -100);
  int64_t start = 0;
  for (const NamedTensors& batch : batches) {
    const Tensor& own = batch.at("input_ids");
    for (int64_t row = 0; row < own.shape()[0]; ++row, start += kShapesGpt.seq) {
      const auto part = own.elements<int64_t>().subspan(row * own.shape()[1], own.shape()[1]);
      std::ranges::copy(part, tokens.begin() + start);
      std::ranges::copy(part, labels.begin() + start);
    }
  }
  return {{"input_ids", Tensor::Integers({kWholeRows, kShapesGpt.seq}, tokens)},
          {"labels", Tensor::Integers({kWholeRows, kShapesGpt.seq}, labels)}};
}

Job LaunchGpt(int64_t rows, const Optimizer& optimizer, const VirtualMesh& mesh,
              const Parallelism& layout, Precision precision = Precision::kFloat32) {
  const Training training = {.model = BuildGpt(kShapesGpt, rows).value(),
                             .loss = NextToken{},
                             .optimizer = optimizer,
                             .clip_norm = 1,
                             .precision = precision};
  return Launch(Compile(training, mesh, layout).value()).value();
}

// Against one device that only ever sees the shape of its plan.
void ExpectAsPadded(Job& job, const Optimizer& optimizer, double tolerance = 2e-5) {
  const std::vector<std::vector<Shape>> steps = {
      {{4, 8}}, {{3, 5}}, {{2, 3}, {5, 8}, {1, 2}}, {{13, 7}}, {{4, 8}, {4, 8}},
      {{3, 5}}, {{4, 8}}};
  Job reference = LaunchGpt(kWholeRows, optimizer, VirtualMesh::Local({}).value(), {});
  std::mt19937 random(1);
  for (const std::vector<Shape>& shapes : steps) {
    std::vector<NamedTensors> batches;
    batches.reserve(shapes.size());
    for (const Shape& shape : shapes) batches.push_back(RandomTokens(shape[0], shape[1], random));
    ASSERT_OK(job.SubmitOver(batches));
    ASSERT_OK(reference.Submit(PaddedTogether(batches)));
  }
  for (size_t step = 1; step <= steps.size(); ++step) {
    ASSERT_OK_AND_ASSIGN(const StepResult got, job.Wait());
    ASSERT_OK_AND_ASSIGN(const StepResult want, reference.Wait());
    EXPECT_EQ(got.step, want.step);
    EXPECT_NEAR(got.loss, want.loss, tolerance * want.loss) << "step " << step;
    EXPECT_NEAR(got.grad_norm, want.grad_norm, 10 * tolerance * want.grad_norm) << "step " << step;
  }
  const NamedTensors held_out = RandomTokens(2, 6, random);
  ASSERT_OK_AND_ASSIGN(const Evaluation got, job.Evaluate(held_out));
  EXPECT_EQ(got.count, 2 * 5);
  EXPECT_NEAR(got.loss, reference.Evaluate(PaddedTogether({held_out}))->loss, tolerance * got.loss);
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  ASSERT_OK_AND_ASSIGN(const NamedTensors wanted, reference.Weights());
  for (const auto& [name, want] : wanted) {
    EXPECT_THAT(weights.at(name).elements<float>(),
                testing::Pointwise(testing::FloatNear(tolerance), want.elements<float>()))
        << name;
  }
}

TEST(ShapesTest, EveryLayoutTrainsAsOneDeviceDoesOnPaddedBatches) {
  const Sgd sgd = {.lr = 0.1, .momentum = 0.5};
  const AdamW adamw = {.lr = 0.01, .weight_decay = 0.1, .epsilon = 1e-3};
  const Lamb lamb = {.lr = 0.01, .weight_decay = 0.1, .epsilon = 1e-3};
  const std::vector<std::tuple<VirtualMesh::LocalShape, Parallelism, Optimizer>> layouts = {
      {{1, 1}, {}, adamw},
      {{2, 1}, {.stages = 2, .microbatches = 2}, sgd},
      {{2, 1}, {.stages = 4, .microbatches = 4, .schedule = Schedule::kZeroBubbleV}, adamw},
      {{1, 2},
       {.stages = 2, .schedule = Schedule::kInterleaved, .recompute = Recompute::kAll},
       sgd},
      {{1, 3}, {.stages = 1, .sharding = Sharding::kData}, sgd},
      {{2, 1}, {.stages = 1, .sharding = Sharding::kZero1}, lamb},
      {{2, 2}, {.stages = 2, .microbatches = 2, .sharding = Sharding::kZero3}, adamw},
      {{2, 2}, {.stages = 2, .sharding = Sharding::kTensor}, adamw},
      {{2, 2},
       {.sharding = Sharding::kZero1, .meshes = {{2, 2}}, .column_sharding = Sharding::kTensor},
       sgd},
      {{3, 1}, {.meshes = {{1, 1}, {1, 2}}}, adamw}};
  for (const auto& [mesh, layout, optimizer] : layouts) {
    Job job = LaunchGpt(4, optimizer, VirtualMesh::Local(mesh).value(), layout);
    SCOPED_TRACE(job.plan().Summary());
    ExpectAsPadded(job, optimizer);
  }
}

TEST(ShapesTest, WorksInBFloat16) {
  const VirtualMesh mesh = VirtualMesh::Local({2, 1}).value();
  Job job = LaunchGpt(4, Sgd{.lr = 0.1}, mesh, {.stages = 2}, Precision::kBFloat16);
  ExpectAsPadded(job, Sgd{.lr = 0.1}, /*tolerance=*/0.005);
}

TEST(ShapesTest, Float8EvaluatesOtherShapesButDoesNotTrainOnThem) {
  Job job = LaunchGpt(kWholeRows, Sgd{}, VirtualMesh::Local({2, 1}).value(), {.stages = 2},
                      Precision::kFloat8);
  std::mt19937 random(1);
  ASSERT_OK(job.Step(RandomTokens(kWholeRows, kShapesGpt.seq, random)));
  const NamedTensors few = RandomTokens(3, 5, random);
  EXPECT_TRUE(IsRefused(job.Step(few), "use bf16"));
  EXPECT_NEAR(job.Evaluate(few)->loss, job.Evaluate(PaddedTogether({few}))->loss, 1e-3);
}

TEST(ShapesTest, WorksOnGpus) {
  if (std::getenv("PIPESHARD_CUDA_MODULE") == nullptr) GTEST_SKIP() << "no back end is named";
  const VirtualMesh gpus = VirtualMesh::Create({{2, 2}, {.kind = "cuda"}}).value();
  Job job = LaunchGpt(4, Sgd{.lr = 0.1}, gpus, {.stages = 2, .sharding = Sharding::kZero1});
  ExpectAsPadded(job, Sgd{.lr = 0.1});
}

// w * x, for any shape.
Graph Scaling(const Shape& shape) {
  Graph graph;
  graph.Output("y",
               graph.Input("x", {DType::kFloat32, shape}) * graph.Weight("w", {}, {.mean = 1}));
  graph.ForOtherShapes(
      [](const std::map<std::string, Shape>& shapes) { return Scaling(shapes.at("x")); });
  return graph;
}

NamedTensors Filled(int64_t rows, int64_t width, float x) {
  return {{"x", Tensor::Floats({rows, width}, std::vector(rows * width, x))},
          {"labels", Tensor({DType::kFloat32, {rows, width}})}};
}

Plan CompileScaling(const Graph& model, int64_t memory_bytes = 0) {
  const VirtualMesh mesh = VirtualMesh::Create({{1}, {.memory_bytes = memory_bytes}}).value();
  return Compile({model, MeanSquaredError{}, Sgd{.lr = 0}}, mesh).value();
}

TEST(ShapesTest, AStepMayHaveMoreShapesThanAreKept) {
  ASSERT_OK_AND_ASSIGN(Job job, Launch(CompileScaling(Scaling({2, 2}))));
  std::vector<NamedTensors> batches;
  double squares = 0;
  double elements = 0;
  for (int width = 1; width <= static_cast<int>(Job::kMaxShapes) + 3; ++width) {
    batches.push_back(Filled(1, width, static_cast<float>(width)));
    squares += width * width * width;
    elements += width;
  }
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK_AND_ASSIGN(const StepResult result, job.StepOver(batches));
    EXPECT_NEAR(result.loss, squares / elements, 1e-3);
    EXPECT_NEAR(result.grad_norm, 2 * squares / elements, 1e-2);
    EXPECT_EQ(job.Step(Filled(2, 2, 3))->loss, 9);
  }
}

TEST(ShapesTest, EvaluationWeighsBatchesAsAStepDoes) {
  ASSERT_OK_AND_ASSIGN(Job job, Launch(CompileScaling(Scaling({2, 2}))));
  EXPECT_EQ(job.Evaluate(Filled(3, 2, 1))->count, 3);
  ASSERT_OK_AND_ASSIGN(const Evaluation a, job.Evaluate(Filled(2, 1, 3)));
  ASSERT_OK_AND_ASSIGN(const Evaluation b, job.Evaluate(Filled(2, 9, 1)));
  EXPECT_NEAR(job.StepOver({Filled(2, 1, 3), Filled(2, 9, 1)})->loss,
              (a.count * a.loss + b.count * b.loss) / (a.count + b.count), 1e-6);
}

TEST(ShapesTest, TheTokensDoNotStandInForMisnamedLabels) {
  Job job = LaunchGpt(2, Sgd{}, VirtualMesh::Local({}).value(), {});
  std::mt19937 random(1);
  NamedTensors batch = RandomTokens(2, 8, random);
  batch["label"] = Tensor::Integers({2}, {0, 1});
  ASSERT_OK(job.Step(batch));
  batch["label"] = batch["input_ids"];
  EXPECT_TRUE(IsRefused(job.Step(batch), "'label' would not be used; name it 'labels'"));
}

TEST(ShapesTest, ARefusedShapeLeavesTheJobAsItWas) {
  ASSERT_OK_AND_ASSIGN(Job job, Launch(CompileScaling(Scaling({2, 2}), /*memory_bytes=*/1 << 20)));
  EXPECT_TRUE(IsRefused(job.Step(Filled(1, 1 << 18, 1)), "no plan fits in memory"));
  EXPECT_TRUE(IsRefused(job.StepOver({Filled(3, 1, 1), Filled(1, 1 << 18, 1)}), "no plan fits"));
  EXPECT_TRUE(IsRefused(job.StepOver({}), "needs a batch"));
  ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(Filled(5, 3, 2)));
  EXPECT_EQ(result.step, 1);
  EXPECT_NEAR(result.loss, 4, 1e-6);

  Job gpt = LaunchGpt(2, Sgd{}, VirtualMesh::Local({}).value(), {});
  std::mt19937 random(1);
  EXPECT_TRUE(IsRefused(gpt.Step(RandomTokens(2, 9, random)), "at most seq=8"));
}

// The memory of this one grows with the square of the width.
Graph OverPairs(const Shape& shape) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, shape}) * graph.Weight("w", {}, {.mean = 1});
  const Value pairs = Reshape(x, {shape[0], shape[1], 1}) * Reshape(x, {shape[0], 1, shape[1]});
  graph.Output("y", Reshape(Sum(pairs, {2}), shape));
  graph.ForOtherShapes(
      [](const std::map<std::string, Shape>& shapes) { return OverPairs(shapes.at("x")); });
  return graph;
}

TEST(ShapesTest, ABatchThatTheMachineCannotHoldLeavesTheJobAsItWas) {
  ASSERT_OK_AND_ASSIGN(Job job, Launch(CompileScaling(OverPairs({2, 2}))));
  EXPECT_EQ(job.Step(Filled(2, 2, 1))->loss, 4);
  EXPECT_TRUE(IsRefused(job.Step(Filled(1, 1 << 22, 1)), "the batch is too large"));
  EXPECT_EQ(job.Step(Filled(1, 3, 1))->loss, 9);
  EXPECT_EQ(job.Step(Filled(2, 2, 1))->loss, 4);
}

TEST(ShapesTest, OnlyTheLastBatchOfAStepTouchesTheOptimizer) {
  const Training training = {BuildGpt(kShapesGpt, 4).value(), NextToken{}, AdamW{}};
  ASSERT_OK_AND_ASSIGN(const Plan first, Compile(training, VirtualMesh::Local({}).value()));
  const BatchForm form = {{{"input_ids", {3, 5}}}, /*accumulates=*/true};
  ASSERT_OK_AND_ASSIGN(const Plan other,
                       PlanAccess::Source(first)->LowerFor(PlanAccess::Message(first), form));
  const proto::Plan& plan = PlanAccess::Message(other);
  const auto last_task_of = [&](const char* program) {
    const proto::Instruction& last = *FindProgram(plan, program)->meshes(0).instructions().rbegin();
    return plan.task_sets(last.run().task_set()).name();
  };
  EXPECT_EQ(last_task_of(kAccumulateProgram), "accumulate");
  EXPECT_EQ(last_task_of(kTrainProgram), "update");
}

TEST(ShapesTest, AnotherShapeMustHaveTheSameWeights) {
  Graph model = Scaling({2, 2});
  model.ForOtherShapes([](const std::map<std::string, Shape>& shapes) {
    Graph graph;
    const Value x = graph.Input("x", {DType::kFloat32, shapes.at("x")});
    graph.Output("y", x * graph.Weight("w", {x.dim(1)}, {}));
    return graph;
  });
  ASSERT_OK_AND_ASSIGN(Job job, Launch(CompileScaling(model)));
  EXPECT_TRUE(IsRefused(job.Step(Filled(2, 3, 1)), "its state 'w' is new, gone or changed"));
}

TEST(ShapesTest, ASavedPlanStillEvaluatesFewerRows) {
  const ScratchFolder folder;
  ASSERT_OK(CompileScaling(Scaling({4, 1})).Save(folder.Path("plan")));
  ASSERT_OK_AND_ASSIGN(Job job, Launch(Plan::Load(folder.Path("plan")).value()));
  EXPECT_TRUE(IsRefused(job.Step(Filled(2, 1, 1)), "a plan from a file"));
  NamedTensors batch = Filled(2, 1, 1);
  batch["x"] = Tensor::Floats({2, 1}, {1, 3});
  ASSERT_OK_AND_ASSIGN(const Evaluation evaluation, job.Evaluate(batch));
  EXPECT_NEAR(evaluation.loss, 5, 1e-5);
  EXPECT_EQ(evaluation.count, 2);
}

TEST(ShapesTest, ExportedModelsLowerForOtherBatchesWithTheirStateInPlace) {
  for (const std::string name : {"gpt2", "llama_padded", "bert", "t5", "resnet"}) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const Graph model,
                         ImportOnnx(PIPESHARD_CASES_DIR "/" + name + "/model.onnx", {.batch = 4}));
    const VirtualMesh mesh = VirtualMesh::Local({2, 2}).value();
    ASSERT_OK_AND_ASSIGN(const Plan plan,
                         Compile({model}, mesh, {.stages = 2, .sharding = Sharding::kTensor}));
    const proto::Plan& first = PlanAccess::Message(plan);
    for (const int64_t rows : {1, 7}) {
      BatchForm form = {.accumulates = rows > 1};
      for (const proto::Input& input : first.inputs()) {
        if (input.is_setting() || input.name() == "labels") continue;
        (form.shapes[input.name()] = {input.shape().begin(), input.shape().end()})[0] = rows;
      }
      ASSERT_OK_AND_ASSIGN(const Plan other, PlanAccess::Source(plan)->LowerFor(first, form));
      const auto& states = first.state();
      for (const proto::State& state : PlanAccess::Message(other).state()) {
        if (state.name().starts_with("@constant") || state.kind() == proto::State::GRADIENT_SUM)
          continue;
        proto::State before = *std::ranges::find(states, state.name(), &proto::State::name);
        for (proto::Location& location : *before.mutable_locations()) location.set_buffer(0);
        EXPECT_EQ(state.SerializeAsString(), before.SerializeAsString()) << state.name();
      }
    }
  }
}

}  // namespace
}  // namespace pipeshard
