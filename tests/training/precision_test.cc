// Training in bfloat16 follows training in float32, however it is laid out.
#include <cmath>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/launcher/job.h"
#include "tests/support/status_matchers.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

constexpr int64_t kBatch = 8;
constexpr int kSteps = 6;
// One rounding to bfloat16. The errors of many rows average out, so the loss stays within it.
constexpr double kRoundingError = 0x1p-8;

struct NamedLayout {
  const char* name;
  VirtualMesh::LocalShape mesh;
  Parallelism parallelism;
};

std::vector<NamedLayout> Layouts() {
  return {
      {"one device", {1, 1}, {}},
      {"tensor", {1, 3}, {.stages = 1, .sharding = Sharding::kTensor}},
      {"zero3", {1, 2}, {.stages = 1, .microbatches = 2, .sharding = Sharding::kZero3}},
      {"pipelined",
       {2, 1},
       {.stages = 2,
        .microbatches = 3,
        .schedule = Schedule::kZeroBubbleH1,
        .recompute = Recompute::kAll}},
  };
}

absl::StatusOr<std::vector<StepResult>> TrainOn(const Graph& model, const NamedTensors& batch,
                                                Precision precision, const NamedLayout& layout) {
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Local(layout.mesh));
  const Training training = {
      .model = model, .optimizer = AdamW{.lr = 2e-3}, .precision = precision};
  ASSIGN_OR_RETURN(const Plan plan, Compile(training, mesh, layout.parallelism));
  ASSIGN_OR_RETURN(Job job, Launch(plan));
  std::vector<StepResult> steps(kSteps);
  for (StepResult& step : steps) {
    ASSIGN_OR_RETURN(step, job.Step(batch));
  }
  return steps;
}

void ExpectTracksFloat32(const Graph& model, const NamedTensors& batch) {
  ASSERT_OK_AND_ASSIGN(const auto exact, TrainOn(model, batch, Precision::kFloat32, Layouts()[0]));
  // Or a model that learned nothing would pass.
  ASSERT_LT(exact.back().loss, (1 - 10 * kRoundingError) * exact.front().loss);
  for (const NamedLayout& layout : Layouts()) {
    SCOPED_TRACE(layout.name);
    ASSERT_OK_AND_ASSIGN(const auto rounded, TrainOn(model, batch, Precision::kBFloat16, layout));
    double largest_change = 0;
    for (int i = 0; i < kSteps; ++i) {
      const double norm = exact[i].grad_norm;
      EXPECT_NEAR(rounded[i].loss, exact[i].loss, kRoundingError * exact[i].loss) << "step " << i;
      EXPECT_NEAR(rounded[i].grad_norm, norm, 8 * kRoundingError * norm) << "step " << i;
      largest_change = std::max(largest_change, std::abs(rounded[i].grad_norm / norm - 1));
    }
    EXPECT_GT(largest_change, 0x1p-15) << "float32 alone would differ this little";
  }
}

TEST(BFloat16TrainingTest, Gpt) {
  const GptConfig config = {.layers = 2, .hidden = 32, .heads = 4, .seq = 8, .vocab = 50};
  ASSERT_OK_AND_ASSIGN(const Graph model, BuildGpt(config, kBatch));
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;
  for (int64_t i = 0; i < kBatch * config.seq; ++i) {
    tokens.push_back(i * 7 % config.vocab);
    labels.push_back((i + 1) * 7 % config.vocab);
  }
  ExpectTracksFloat32(model, {{"input_ids", Tensor::Integers({kBatch, config.seq}, tokens)},
                              {"labels", Tensor::Integers({kBatch, config.seq}, labels)}});
}

TEST(BFloat16TrainingTest, Llama) {
  const std::string folder = PIPESHARD_CASES_DIR "/llama/";
  ASSERT_OK_AND_ASSIGN(const Graph model, ImportOnnx(folder + "model.onnx", {.batch = kBatch}));
  ASSERT_OK_AND_ASSIGN(NamedTensors batch, ReadSafetensors(folder + "data.safetensors"));
  for (auto& [name, tensor] : batch) {
    TensorType type = tensor.type();
    type.shape[0] = kBatch;
    Tensor rows(type);
    std::ranges::copy(tensor.bytes().first(type.bytes()), rows.bytes().begin());
    tensor = std::move(rows);
  }
  ExpectTracksFloat32(model, batch);
}

}  // namespace
}  // namespace pipeshard
