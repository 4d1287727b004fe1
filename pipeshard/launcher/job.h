// Starts a plan's workers and trains on them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/launcher/job_communicator.h"
#include "pipeshard/plan/plan.h"

namespace pipeshard {

struct LaunchOptions {
  // These three override what the plan was compiled with. A `clip_norm` of 0 turns clipping off.
  std::optional<double> lr = {};
  std::optional<double> weight_decay = {};
  std::optional<double> clip_norm = {};
  uint32_t seed = 0;
  // How long any wait may go without progress.
  double timeout_seconds = 300;
  TransportKind transport = TransportKind::kAutomatic;
  // Where the model is now, if not where the plan says.
  std::string model_path = {};
  // First values, by name, in place of the model's.
  NamedTensors weights = {};
  // The `pipeshard` program. By default $PIPESHARD_WORKER, or else the one of this build.
  std::string worker_program = {};
  // Once this is true, waits end with kCancelled. A signal handler may set it. It must outlive the
  // job.
  const std::atomic<bool>* cancel = nullptr;
  // If set, the job records what its devices do, and writes this file for Perfetto when it ends,
  // also after a failure. It keeps the first step and the latest 8, up to a million spans in all.
  std::string trace_file = {};
};

struct StepResult {
  int64_t step = 0;      // From 1.
  double loss = 0;       // Before the update.
  double grad_norm = 0;  // Before clipping.
  double lr = 0;
  // No weight changed: the step had no label to learn from, or its gradients were not finite.
  bool skipped = false;
  // Wall time since the step was submitted or the step before it ended, whichever is later.
  double seconds = 0;
};

// A running plan. Its workers end with it. Not thread-safe.
//
// A call that is refused leaves the job as it was. A failure on a worker ends the workers, and
// every later call returns that failure.
class Job {
 public:
  // The job fails when this many steps in a row have a loss or a norm that is not finite.
  static constexpr int kMaxNonFiniteSteps = 10;

  Job(Job&& other) noexcept;
  Job& operator=(Job&& other) noexcept;
  ~Job();

  // Trains on one batch: a tensor for each of the model's inputs, and "labels". Tensors of other
  // types are converted, but not from floats to integers.
  absl::StatusOr<StepResult> Step(const NamedTensors& batch);

  // Step in two halves, so that the next batch travels while this one runs. Submit copies the
  // batch, and Wait returns results in order. The other calls need every result to be collected.
  absl::Status Submit(const NamedTensors& batch);
  absl::StatusOr<StepResult> Wait();

  // The weights with the model's own names, shapes and types.
  absl::StatusOr<NamedTensors> Weights();
  // The same as a safetensors file, which appears whole or not at all. It needs little memory.
  absl::Status SaveWeights(const std::string& path);

  // Writes `trace_file` now, so that an error can be reported. It does nothing without that option,
  // and also works after a failure.
  absl::Status SaveTrace();

  // A communicator whose ranks are the devices of those stages, in order and each once. It uses the
  // job's own transports and changes nothing in training. A job has room for 64 different lists of
  // stages.
  absl::StatusOr<JobCommunicator> OpenCommunicator(const std::vector<int>& stages);

 private:
  friend absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options);
  class Running;
  explicit Job(std::shared_ptr<Running> running);

  std::shared_ptr<Running> running_;  // Its communicators hold weak pointers.
};

// Starts a worker process on this machine for each of the plan's hosts, and gives the devices their
// programs and weights. What can be checked without a worker is checked first.
absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options = {});

}  // namespace pipeshard
