// Training with 8-bit products gives the same results, within rounding, however it is laid out.
#include "pipeshard/compiler/passes/fp8.h"

#include <cmath>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"
#include "tests/support/planning.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

constexpr int64_t kFp8Batch = 8;
constexpr GptConfig kGpt = {.layers = 2, .hidden = 32, .heads = 4, .seq = 8, .vocab = 50};

struct Fp8Layout {
  const char* name;
  VirtualMesh::LocalShape mesh;
  Parallelism parallelism;
  unsigned scramble = 0;  // If not 0, the seed of a random split for every op.
};

std::vector<Fp8Layout> Fp8Layouts() {
  return {
      {"one device", {1, 1}, {}},
      {"tensor", {1, 3}, {.stages = 1, .sharding = Sharding::kTensor}},
      {"zero1", {2, 1}, {.stages = 1, .microbatches = 3, .sharding = Sharding::kZero1}},
      {"zero3", {1, 3}, {.stages = 1, .microbatches = 2, .sharding = Sharding::kZero3}},
      {"pipelined",
       {2, 2},
       {.stages = 2,
        .microbatches = 3,
        .schedule = Schedule::kZeroBubbleH1,
        .recompute = Recompute::kAll}},
      {"scrambled", {1, 4}, {.microbatches = 2, .meshes = {{2, 2}}}, 1},
      {"scrambled stages", {2, 2}, {.stages = 2, .microbatches = 2}, 2},
  };
}

absl::StatusOr<Job> Start(Training training, const Fp8Layout& layout) {
  training.precision = Precision::kFloat8;
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Local(layout.mesh));
  std::mt19937 random(layout.scramble);
  ASSIGN_OR_RETURN(const Plan plan,
                   layout.scramble == 0
                       ? Compile(training, mesh, layout.parallelism)
                       : Planning(training, mesh, layout.parallelism).Scrambled(random));
  return Launch(plan);
}

NamedTensors Tokens(int64_t stride) {
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;
  for (int64_t i = 0; i < kFp8Batch * kGpt.seq; ++i) {
    tokens.push_back(i * stride % kGpt.vocab);
    labels.push_back((i + 1) * stride % kGpt.vocab);
  }
  return {{"input_ids", Tensor::Integers({kFp8Batch, kGpt.seq}, tokens)},
          {"labels", Tensor::Integers({kFp8Batch, kGpt.seq}, labels)}};
}

absl::StatusOr<std::vector<StepResult>> TrainGpt(const Fp8Layout& layout, bool evaluates) {
  ASSIGN_OR_RETURN(const Graph model, BuildGpt(kGpt, kFp8Batch));
  ASSIGN_OR_RETURN(Job job, Start({.model = model, .optimizer = AdamW{.lr = 2e-3}}, layout));
  std::vector<StepResult> steps(6);
  for (StepResult& step : steps) {
    if (evaluates) RETURN_IF_ERROR(job.Evaluate(Tokens(3)).status());
    ASSIGN_OR_RETURN(step, job.Step(Tokens(7)));
  }
  return steps;
}

TEST(Fp8TrainingTest, LayoutsAgreeWithinRounding) {
  // One rounding to E4M3. The errors of many elements average out, far below it in the loss.
  constexpr double kRoundingError = 0x1p-4;
  ASSERT_OK_AND_ASSIGN(const auto whole, TrainGpt(Fp8Layouts()[0], /*evaluates=*/false));
  ASSERT_LT(whole.back().loss, (1 - kRoundingError) * whole.front().loss);
  for (const Fp8Layout& layout : Fp8Layouts()) {
    SCOPED_TRACE(layout.name);
    ASSERT_OK_AND_ASSIGN(const auto split, TrainGpt(layout, /*evaluates=*/false));
    for (size_t i = 0; i < whole.size(); ++i) {
      EXPECT_NEAR(split[i].loss / whole[i].loss, 1, kRoundingError / 16) << "step " << i;
      EXPECT_NEAR(split[i].grad_norm / whole[i].grad_norm, 1, kRoundingError) << "step " << i;
    }
  }
}

TEST(Fp8TrainingTest, EvaluationChangesNoScale) {
  const Fp8Layout layout = Fp8Layouts()[4];
  ASSERT_OK_AND_ASSIGN(const auto plain, TrainGpt(layout, /*evaluates=*/false));
  ASSERT_OK_AND_ASSIGN(const auto interrupted, TrainGpt(layout, /*evaluates=*/true));
  for (size_t i = 0; i < plain.size(); ++i) {
    EXPECT_EQ(interrupted[i].loss, plain[i].loss) << "step " << i;
    EXPECT_EQ(interrupted[i].grad_norm, plain[i].grad_norm) << "step " << i;
  }
}

// After one huge input, all ordinary ones round to 0 until it has left the history. A device or a
// microbatch that missed it would give a loss.
TEST(Fp8TrainingTest, AmaxIsOverAllMicrobatchesAndDevices) {
  constexpr int64_t kWidth = 6;
  Graph model;
  const Value x = model.Input("x", {DType::kFloat32, {kFp8Batch, kWidth}});
  model.Output("y", MatMul(x, model.Weight("w", {kWidth, kWidth}, {.mean = 0.5})));
  const auto batch = [](int64_t outlier) {
    std::vector<float> values(kFp8Batch * kWidth, 1);
    if (outlier >= 0) values[outlier] = -0x1p30;
    return NamedTensors{{"x", Tensor::Floats({kFp8Batch, kWidth}, values)},
                        {"labels", Tensor({DType::kFloat32, {kFp8Batch, kWidth}})}};
  };
  for (const Fp8Layout& layout : Fp8Layouts()) {
    SCOPED_TRACE(layout.name);
    ASSERT_OK_AND_ASSIGN(Job job, Start({model, MeanSquaredError{}, Sgd{.lr = 0}}, layout));
    for (const int64_t outlier : {int64_t{0}, kFp8Batch * kWidth - 1}) {
      ASSERT_OK(job.Step(batch(outlier)).status());
      for (int64_t age = 1; age <= kAmaxHistory + 1; ++age) {
        ASSERT_OK_AND_ASSIGN(const StepResult step, job.Step(batch(-1)));
        ASSERT_NEAR(step.loss, age <= kAmaxHistory ? 0 : 9, 1e-5) << "after " << age << " steps";
      }
    }
  }
}

}  // namespace
}  // namespace pipeshard
