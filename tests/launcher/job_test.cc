// Real plans on real worker processes.
#include "pipeshard/launcher/job.h"

#include <cmath>
#include <numeric>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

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

}  // namespace
}  // namespace pipeshard
