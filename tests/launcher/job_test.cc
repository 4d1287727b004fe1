// Real plans on real worker processes.
#include "pipeshard/launcher/job.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::HasSubstr;

// y = b * (a * x) with a = 2 and b = 3, in two stages on two hosts.
absl::StatusOr<Job> LaunchProduct(const LaunchOptions& options = {}) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {2, 1}});
  const Value hidden = Linear(x, graph.Weight("a", {1, 1}, {.mean = 2}));
  graph.Output("y", Linear(hidden, graph.Weight("b", {1, 1}, {.mean = 3})));
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Local({.hosts = 2}));
  ASSIGN_OR_RETURN(const Plan plan, Compile({graph, MeanSquaredError{}, Sgd{.lr = 0.125}}, mesh,
                                            {.stages = 2, .microbatches = 2}));
  return Launch(plan, options);
}

NamedTensors Batch(float x, float label) {
  return {{"x", Tensor::Floats({2, 1}, {x, x})},
          {"labels", Tensor::Floats({2, 1}, {label, label})}};
}

TEST(JobTest, TakesTheStepThatArithmeticPredicts) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct());
  ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(Batch(1, 5)));
  EXPECT_EQ(result.step, 1);
  EXPECT_EQ(result.loss, 1);
  EXPECT_NEAR(result.grad_norm, std::hypot(6, 4), 1e-5);
  EXPECT_FALSE(result.skipped);
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  EXPECT_THAT(weights.at("a").elements<float>(), ElementsAre(FloatEq(2 - 0.125 * 6)));
  EXPECT_THAT(weights.at("b").elements<float>(), ElementsAre(FloatEq(3 - 0.125 * 4)));
}

TEST(JobTest, OptionsOverrideThePlan) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct({.lr = 1,
                                               .weight_decay = 0.5,
                                               .clip_norm = 1,
                                               .weights = {{"a", Tensor::Floats({1, 1}, {4})}}}));
  ASSERT_OK(job.Step(Batch(1, 11.5)));  // The gradients are 3 and 4.
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  EXPECT_NEAR(weights.at("a").elements<float>()[0], 4 * 0.5 - 0.6, 1e-5);
  EXPECT_NEAR(weights.at("b").elements<float>()[0], 3 * 0.5 - 0.8, 1e-5);
}

TEST(JobTest, TheRateWarmsUpAndDecays) {
  using enum RateSchedule::Decay;
  const std::map<RateSchedule::Decay, std::vector<double>> expected = {
      {kConstant, {0, 0.5, 1, 1, 1, 1, 1}},
      {kLinear, {0, 0.5, 1, 2.0 / 3, 1.0 / 3, 0, 0}},
      {kCosine, {0, 0.5, 1, 0.75, 0.25, 0, 0}}};
  for (const auto& [decay, shares] : expected) {
    ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct({.lr = 0.01, .rate_schedule = {2, decay, 5}}));
    double a = 2;
    double b = 3;
    for (const double share : shares) {
      ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(Batch(1, 5)));
      EXPECT_NEAR(result.lr, 0.01 * share, 1e-12);
      EXPECT_NEAR(result.loss, std::pow(a * b - 5, 2), 1e-5);
      const double change = 0.01 * share * 2 * (a * b - 5);
      b -= change * std::exchange(a, a - change * b);
    }
  }
  EXPECT_TRUE(IsRefused(LaunchProduct({.rate_schedule = {.decay = kLinear}}), "total number"));
}

TEST(JobTest, APlanOfTrainingEvaluatesAndDoesNotInfer) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct());
  EXPECT_TRUE(IsRefused(job.Infer(Batch(1, 0)), "cannot infer"));
  EXPECT_TRUE(IsRefused(job.SaveCheckpoint(), "without a checkpoint folder"));
  ASSERT_OK_AND_ASSIGN(const Evaluation evaluation, job.Evaluate(Batch(1, 3)));
  EXPECT_EQ(evaluation.loss, 9);
  EXPECT_EQ(evaluation.count, 2);
  EXPECT_EQ(job.steps(), 0);
}

// y = 2x for five rows, and perhaps also their sum.
absl::StatusOr<Job> LaunchDoubling(bool sums_rows) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {5, 1}});
  const Value y = Linear(x, graph.Weight("a", {1, 1}, {.mean = 2}));
  graph.Output("y", y);
  if (sums_rows) graph.Output("sum", Sum(y, {0}));
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Local({.hosts = 2}));
  const Parallelism layout = {.stages = 1, .microbatches = 2, .sharding = Sharding::kData};
  ASSIGN_OR_RETURN(const Plan plan, CompileInference({graph}, mesh, layout));
  return Launch(plan);
}

TEST(JobTest, InfersBatchesOfAnyLengthInOrder) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchDoubling(/*sums_rows=*/false));
  EXPECT_TRUE(IsRefused(job.Step(Batch(1, 0)), "cannot train"));
  EXPECT_TRUE(IsRefused(job.Evaluate(Batch(1, 0)), "cannot evaluate"));
  EXPECT_TRUE(
      IsRefused(job.Infer({{"x", Tensor({DType::kFloat32, {6, 1}})}}), "needs float32[5,1]"));
  ASSERT_OK(job.SubmitInference({{"x", Tensor::Floats({5, 1}, {1, 2, 3, 4, 5})}}));
  ASSERT_OK(job.SubmitInference({{"x", Tensor::Floats({1, 1}, {6})}}));
  EXPECT_TRUE(IsRefused(job.Wait(), "cannot train"));
  EXPECT_THAT(job.WaitForOutputs()->at("y").elements<float>(), ElementsAre(2, 4, 6, 8, 10));
  EXPECT_THAT(job.WaitForOutputs()->at("y").elements<float>(), ElementsAre(12));
}

TEST(JobTest, AnOutputOfAllRowsNeedsAFullBatch) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchDoubling(/*sums_rows=*/true));
  EXPECT_TRUE(IsRefused(job.Infer(Batch(1, 0)), "'sum' is not made row by row"));
  ASSERT_OK_AND_ASSIGN(const NamedTensors outputs,
                       job.Infer({{"x", Tensor::Floats({5, 1}, {1, 2, 3, 4, 5})}}));
  EXPECT_THAT(outputs.at("sum").elements<float>(), ElementsAre(30));
}

TEST(JobTest, SubmittedStepsRunInOrder) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct({.lr = 0}));
  for (int step = 1; step <= 4; ++step) ASSERT_OK(job.Submit(Batch(1, 6.0F + step)));
  EXPECT_TRUE(absl::IsFailedPrecondition(job.Weights().status()));
  for (int step = 1; step <= 4; ++step) {
    ASSERT_OK_AND_ASSIGN(const StepResult result, job.Wait());
    EXPECT_EQ(result.step, step);
    EXPECT_EQ(result.loss, step * step);
  }
  EXPECT_TRUE(absl::IsFailedPrecondition(job.Wait().status()));
}

TEST(JobTest, ARefusedCallLeavesTheJobAsItWas) {
  const ScratchFolder folder;
  ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct());
  EXPECT_TRUE(IsRefused(job.Step({{"x", Tensor::Floats({1, 1}, {1})}}), "'labels' is missing"));
  EXPECT_TRUE(IsRefused(job.SaveWeights(folder.Path("none/weights")), "cannot write"));
  ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(Batch(1, 5)));
  EXPECT_EQ(result.step, 1);
  EXPECT_EQ(result.loss, 1);
}

TEST(JobTest, RefusesBadOptionsBeforeItStartsAWorker) {
  const ScratchFolder folder;
  const auto launch = [&](LaunchOptions options) {
    options.worker_program = folder.Path("missing");
    return LaunchProduct(options);
  };
  EXPECT_THAT(launch({}).status().ToString(), HasSubstr("cannot start"));
  EXPECT_TRUE(IsRefused(launch({.lr = NAN}), "lr must be finite"));
  EXPECT_TRUE(IsRefused(launch({.timeout_seconds = 0}), "timeout"));
  EXPECT_TRUE(IsRefused(launch({.model_path = "model.onnx"}), "not compiled from a file"));
  EXPECT_TRUE(IsRefused(launch({.weights = {{"c", Tensor()}}}), "no weight 'c'"));
  EXPECT_TRUE(IsRefused(launch({.weights = {{"a", Tensor()}}}), "is float32[1,1], not float32[0]"));
}

TEST(JobTest, StopsAfterTenNonFiniteStepsInARow) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchProduct({.lr = 0}));
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK_AND_ASSIGN(const StepResult finite, job.Step(Batch(1, 5)));
    EXPECT_EQ(finite.loss, 1);
    for (int i = 1; i < Job::kMaxNonFiniteSteps; ++i) {
      ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(Batch(NAN, 5)));
      EXPECT_TRUE(result.skipped);
    }
  }
  const absl::Status status = job.Step(Batch(NAN, 5)).status();
  EXPECT_THAT(status.ToString(), HasSubstr("not finite in 10 steps in a row"));
  EXPECT_EQ(job.Step(Batch(1, 5)).status(), status);
}

TEST(JobTest, WeightsLargerThanOneMessageComeBackUnchanged) {
  constexpr int64_t kWidth = 1500;  // 9 MB.
  std::vector<float> values(kWidth * kWidth);
  std::iota(values.begin(), values.end(), 0.0F);
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {2, kWidth}});
  graph.Output("y", Linear(x, graph.Weight("w", {kWidth, kWidth}, {})));
  ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({.hosts = 2}));
  ASSERT_OK_AND_ASSIGN(const Plan plan, Compile({graph, MeanSquaredError{}}, mesh, {.stages = 1}));
  const Tensor first = Tensor::Floats({kWidth, kWidth}, values);
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan, {.weights = {{"w", first.As(DType::kFloat64)}}}));

  const ScratchFolder folder;
  ASSERT_OK(job.SaveWeights(folder.Path("weights")));
  for (const auto& weights : {job.Weights(), ReadSafetensors(folder.Path("weights"))}) {
    ASSERT_OK(weights);
    EXPECT_EQ(weights->size(), 1);
    EXPECT_TRUE(AsText(weights->at("w").bytes()) == AsText(first.bytes()));
  }
}

TEST(JobTest, AWeightsFileYieldsToGivenWeightsAndMayLackSome) {
  constexpr int64_t kWidth = 1500;  // Several pieces, in a type of another size than the model's.
  std::vector<float> values(kWidth * kWidth);
  std::iota(values.begin(), values.end(), 0.0F);
  const Tensor large = Tensor::Floats({kWidth, kWidth}, values);
  Graph graph;
  Value y = graph.Input("x", {DType::kFloat32, {2, kWidth}});
  y = Linear(y, graph.Weight("large", {kWidth, kWidth}, {}));
  y = Linear(y, graph.Weight("absent", {1, kWidth}, {.deviation = 1}));
  graph.Output("y", Linear(y, graph.Weight("given", {1, 1}, {})));
  ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({.hosts = 2}));
  ASSERT_OK_AND_ASSIGN(const Plan plan, Compile({graph, MeanSquaredError{}}, mesh,
                                                {.stages = 1, .sharding = Sharding::kZero3}));
  const ScratchFolder folder;
  const std::string file = folder.Path("weights");
  ASSERT_OK(WriteSafetensors(
      file, {{"large", large.As(DType::kFloat64)}, {"given", Tensor::Floats({1, 1}, {3})}}));
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan, {.weights = {{"given", Tensor::Floats({1, 1}, {4})}},
                                              .weights_file = file}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  ASSERT_OK_AND_ASSIGN(const NamedTensors own, Launch(plan).value().Weights());
  EXPECT_TRUE(AsText(weights.at("large").bytes()) == AsText(large.bytes()));
  EXPECT_TRUE(AsText(weights.at("absent").bytes()) == AsText(own.at("absent").bytes()));
  EXPECT_THAT(weights.at("given").elements<float>(), ElementsAre(4));
}

}  // namespace
}  // namespace pipeshard
