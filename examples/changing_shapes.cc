// Trains a small GPT over two workers on batches whose shapes change, with checkpoints. If a worker
// is killed, the job starts another and goes on, to the same result.
#include <iomanip>
#include <iostream>
#include <random>

#include "pipeshard/base/status.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/launcher/job.h"

namespace {

using namespace pipeshard;

constexpr GptConfig kModel = {.layers = 2, .hidden = 32, .heads = 2, .seq = 32, .vocab = 50};

// Rows that count upwards from anywhere. Each new shape costs a lowering, so there are few.
NamedTensors DrawBatch(std::mt19937& random) {
  const int64_t rows = 2 << (random() % 3);
  const int64_t length = 8 << (random() % 3);
  std::vector<int64_t> tokens(rows * length);
  auto next = static_cast<int64_t>(random() % kModel.vocab);
  for (int64_t& token : tokens) token = next++ % kModel.vocab;
  return {{"input_ids", Tensor::Integers({rows, length}, tokens)}};
}

// A restart repeats steps, so their batches must follow from their numbers alone.
std::vector<NamedTensors> BatchesOf(int64_t step) {
  std::mt19937 random(step);
  return {DrawBatch(random), DrawBatch(random)};
}

absl::Status Train(const std::string& folder) {
  ASSIGN_OR_RETURN(const Graph model, BuildGpt(kModel, /*batch=*/8));
  const Training training = {.model = model,
                             .loss = NextToken{},
                             .optimizer = AdamW{.lr = 3e-3, .weight_decay = 0.1},
                             .groups = {{"bias|ln_", AdamW{.lr = 1e-2}}}};
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Local({.hosts = 2}));
  ASSIGN_OR_RETURN(const Plan plan, Compile(training, mesh, {.stages = 2}));

  const auto log = [](Notice /*kind*/, const std::string& text) { std::cerr << text << "\n"; };
  ASSIGN_OR_RETURN(
      Job job, Launch(plan, {.checkpoints = {.folder = folder, .resume = true, .every_steps = 50},
                             .max_restarts = 3,
                             .log = log}));
  const auto show = [](const StepResult& result) {
    if (result.step % 20 == 0) {
      std::cout << "step " << result.step << ": loss " << std::setprecision(9) << result.loss
                << std::endl;
    }
    return absl::OkStatus();
  };
  return job.Train({.last_step = 400, .read = BatchesOf, .after_step = show});
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 2 ? Train(argv[1]) : InvalidArgument("name a folder for checkpoints");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
