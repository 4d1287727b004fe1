// Starts a plan's workers and trains or infers on them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/credentials.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/launcher/job_communicator.h"
#include "pipeshard/launcher/saved_type.h"
#include "pipeshard/launcher/workers.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/plan/plan.h"

namespace pipeshard {

// How the learning rate changes. Step t, counted from 0, has t / warmup_steps of it during the
// warm-up, as in Hugging Face's schedules. It then decays, to reach 0 after `total_steps`.
struct RateSchedule {
  enum class Decay { kConstant, kLinear, kCosine };
  int64_t warmup_steps = 0;
  Decay decay = Decay::kConstant;
  int64_t total_steps = 0;
};

struct CheckpointOptions {
  // The job holds this folder while it runs. Unless it resumes, the folder must be empty or absent.
  std::string folder = {};
  // Goes on from the newest whole checkpoint, on any mesh and layout, or afresh if none was ever
  // saved. A folder whose checkpoints are all damaged is refused. The rate, the decay and the limit
  // that LaunchOptions leave out are those that the checkpoint's run was given.
  bool resume = false;
  int keep = 3;  // How many of the newest stay.
  // Facts about the run, such as which data it reads. Resuming is refused if one differs.
  std::map<std::string, std::string> identity = {};
  // Stored with each checkpoint, for ReadCheckpointSettings. They may differ between runs.
  std::map<std::string, std::string> settings = {};
  // When Job::Train saves: after every so many steps or, without that, about every so many seconds,
  // where 0 is never.
  std::optional<int64_t> every_steps = {};
  double every_seconds = 600;
};

// What a person should know about a running job. A plan is told by its summary, when it changes.
enum class Notice { kNote, kWarning, kPlan };

// Gives `count` elements of a state, flat, from `first` on, in any type. It is called on the thread
// that calls the job.
using StateSupplier =
    std::function<absl::StatusOr<Tensor>(const std::string& name, int64_t first, int64_t count)>;
// Takes some elements of a state, flat, from `first` on.
using StateSink =
    std::function<absl::Status(const std::string& name, int64_t first, const Tensor& piece)>;

// Values that are read a few megabytes at a time. An optimizer's state has its weight's name and
// "@momentum", "@mean", "@square" or "@largest_square", and "@steps" counts its steps.
struct SuppliedState {
  std::vector<std::string> names = {};
  StateSupplier read = {};
};

struct LaunchOptions {
  // These three override what a plan for training was compiled with, the first two for group 0.
  // A `clip_norm` of 0 turns clipping off.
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
  // The `pipeshard` program. By default $PIPESHARD_WORKER, or else the one beside the library.
  std::string worker_program = {};
  // Once this is true, waits end with kCancelled. A signal handler may set it. It must outlive the
  // job.
  const std::atomic<bool>* cancel = nullptr;
  // If set, the job records what its devices do, and writes this file for Perfetto when it ends,
  // also after a failure, if it has begun a step. It keeps the first step and the latest 8, up to a
  // million spans in all. In inference, each batch is a step. Only a step of one batch of the
  // plan's own shape is recorded.
  std::string trace_file = {};
  RateSchedule rate_schedule = {};
  CheckpointOptions checkpoints = {};  // Refused with a plan for inference.
  // A safetensors file of first values, in place of the model's. It is read a few megabytes at a
  // time. It may lack some weights, and those of `weights` take precedence.
  std::string weights_file = {};
  Workers workers = LocalWorkers{};
  // Daemons need theirs. Workers that the job starts get a random token, and TLS if it is given.
  Credentials credentials = {};
  // If a worker is lost during the launch, Launch returns a job that has failed and can recover.
  bool keeps_failed_launch = false;
  // Whether `trace_file` also has each kernel. They then run one by one, which slows a GPU's step.
  bool traces_kernels = false;
  // Without it, steps that are not finite never end the workers, so their weights can be saved.
  bool fails_when_not_finite = true;
  // How often Launch and Job::Train together may recover from the loss of a worker.
  int max_restarts = 0;
  // Is told of restarts and failed saves as they happen. Without it, TakeWarnings gives them.
  std::function<void(Notice, const std::string&)> log = {};
  // First values that take precedence over all others. A restart reads again what no checkpoint
  // has.
  SuppliedState supplied = {};
  // For a run that goes on from given state: the steps before its first, so that dropout draws as
  // it would have without the break.
  int64_t earlier_steps = 0;
};

// Numbers of one group's optimizer. One that is left out stays as it is.
struct OptimizerNumbers {
  std::optional<double> lr = {};  // The rate's schedule still scales it.
  std::optional<double> weight_decay = {};
  std::optional<double> beta1 = {};
  std::optional<double> beta2 = {};
  std::optional<double> epsilon = {};
  std::optional<double> momentum = {};  // For an Sgd that was compiled with some.
};

// Compiles the job's model again, for the hosts that remain.
using Recompiler = std::function<absl::StatusOr<Plan>(const Cluster& remaining)>;

struct Evaluation {
  double loss = 0;
  // Its weight in a mean over batches: the labels that were not ignored, or else the rows.
  // Under MeanSquaredError, a row that is twice as long as the plan's counts twice.
  double count = 0;
};

struct StepResult {
  int64_t step = 0;      // From 1.
  double loss = 0;       // Before the update.
  double grad_norm = 0;  // Before clipping.
  double lr = 0;         // Of group 0.
  // No weight changed: the step had no label to learn from, or its gradients were not finite.
  bool skipped = false;
  // Wall time since the step was submitted or the step before it ended, whichever is later.
  double seconds = 0;
  // See Training::reports_metrics. Those of several batches are joined as their losses are.
  std::map<std::string, double> metrics = {};
  // With Training::reports_expert_load: by the name of each mixture, how many tokens chose each of
  // its experts. Padding counts as tokens do.
  std::map<std::string, std::vector<int64_t>> expert_load = {};
};

struct VariantBatch {
  NamedTensors tensors;  // With a variant, exactly its inputs.
  Variant variant = {};
};

// What Job::Train does. Steps count from 1, and a restart repeats those since the last checkpoint.
// An error from one of the functions ends the loop, once `after_step` has heard of the open steps.
struct TrainingLoop {
  int64_t last_step = 0;
  // The batches of a step. It runs on a thread of its own, a few steps ahead.
  std::function<absl::StatusOr<std::vector<NamedTensors>>(int64_t step)> read;
  // As the step is sent, which may be before the one before it has ended. For SetNumbers.
  std::function<absl::Status(int64_t step)> before_step = {};
  std::function<absl::Status(const StepResult&)> after_step = {};
  // Whether `after_step` needs an idle job, as it does to evaluate. After the last step it has one.
  std::function<bool(int64_t step)> pauses_after = {};
  // Once it is true the open steps end, the progress is saved, and Train gives kCancelled.
  std::function<bool()> should_stop = {};
  // Before the first step, and again after each restart.
  std::function<absl::Status()> on_start = {};
  std::function<void()> before_restart = {};
  // In place of each periodic checkpoint, for a job that has no folder for them.
  std::function<absl::Status()> save_progress = {};
  // In place of the checkpoint after the last step. If it loses a worker, the job restarts.
  std::function<absl::Status()> finish = {};
};

struct SavedCheckpoint {
  int64_t step = 0;
  std::string path;  // Empty if an earlier job wrote it.
};

class RunningJob;

// A running plan. Its workers end with it. Not thread-safe.
//
// Step, Submit, Wait, Evaluate and SaveCheckpoint need a plan for training. Infer, SubmitInference
// and WaitForOutputs need one for inference, or a variant for it. The other calls work with both.
//
// A batch may have another shape than the plan's, if its model allows that: see Plan and
// Graph::ForOtherShapes. The first such batch waits while programs for its shape are lowered and
// loaded. They share the job's state and one workspace, which grows to what the largest needs.
//
// A call that is refused leaves the job as it was. A failure on a worker ends the workers, and
// every later call returns that failure, until the job recovers.
class Job {
 public:
  // Training fails when this many steps in a row have a loss or a norm that is not finite.
  static constexpr int kMaxNonFiniteSteps = 10;
  // It keeps the programs of this many shapes, those that were used last.
  static constexpr size_t kMaxShapes = 32;

  Job(Job&& other) noexcept;
  Job& operator=(Job&& other) noexcept;
  ~Job();

  // Trains on one batch: a tensor for each of the model's inputs, and "labels". Tensors of other
  // types are converted, floats to integers only if they are whole.
  absl::StatusOr<StepResult> Step(const NamedTensors& batch);

  // One update from the gradients of all the batches. The loss is their mean, in which each counts
  // as Evaluation::count says. It takes one more copy of the gradients.
  absl::StatusOr<StepResult> StepOver(absl::Span<const NamedTensors> batches);

  // Step in two halves, so that the next batch travels while this one runs. Submit copies the
  // batch, and Wait returns results in order. The other calls need every result to be collected.
  absl::Status Submit(const NamedTensors& batch);
  absl::Status SubmitOver(absl::Span<const NamedTensors> batches);
  absl::StatusOr<StepResult> Wait();
  absl::StatusOr<StepResult> StepOverVariants(absl::Span<const VariantBatch> batches);

  // Passes each trained weight's gradient on one batch to `sink`, without dropout or clipping, and
  // returns the loss. It changes nothing.
  absl::StatusOr<double> ReadGradients(const VariantBatch& batch, const StateSink& sink);

  // For the steps that are submitted from now on. Checkpoints store them, and recovering or
  // resuming takes them back to that step's.
  absl::Status SetNumbers(int group, const OptimizerNumbers& numbers);

  // Takes the steps from steps() on, one sent ahead, with checkpoints and restarts. If it has to
  // stop, it saves a checkpoint first. A run that has diverged gives kAborted, and weights that
  // have diverged never become a checkpoint.
  absl::Status Train(const TrainingLoop& loop);

  // The loss of a batch, without dropout. It changes nothing. As for Infer, the batch may be short.
  absl::StatusOr<Evaluation> Evaluate(const NamedTensors& batch);

  // The model's outputs, by name. The batch has no labels. It may have fewer rows than the plan's
  // even if the model's shapes are fixed, unless its rows depend on each other. The two halves work
  // as Submit and Wait do.
  absl::StatusOr<NamedTensors> Infer(const NamedTensors& batch, const Variant& variant = {});
  absl::Status SubmitInference(const NamedTensors& batch);
  absl::StatusOr<NamedTensors> WaitForOutputs();

  // The steps that have ended, with those of the checkpoint that it resumed from. In inference,
  // the batches whose outputs have been returned.
  int64_t steps() const;
  // How many of the latest steps had a loss or a norm that was not finite. A checkpoint of such a
  // step does not replace older ones.
  int non_finite_steps() const;
  // What a person should know about the launch, such as a damaged checkpoint that was passed over.
  const std::vector<std::string>& notes() const;
  // Writes a checkpoint, and returns its path. A failure to write leaves the job running, and the
  // earlier checkpoints whole. The attachment is stored with it, and has at most 128 MiB.
  absl::StatusOr<std::string> SaveCheckpoint(const std::string& attachment = "");
  // The same, but it returns once the workers have a snapshot, which they write while steps go on.
  // A later failure to write is a warning. The next save and the job's end wait for it. A small
  // checkpoint, or one whose snapshot does not fit in memory, is written at once.
  absl::Status StartCheckpoint(const std::string& attachment = "");
  // That of the checkpoint that it has gone on from.
  const std::string& attachment() const;
  // The newest one that it has gone on from, or knows to be written whole.
  std::optional<SavedCheckpoint> checkpoint() const;
  // Whether that one is of its present step.
  bool IsSaved() const;

  // What has ended the workers, if anything has.
  absl::Status failure() const;
  // Fails with kUnavailable once a worker has been told to end. The job still works, so that it can
  // save a checkpoint; it should then end or recover. It calls no worker.
  absl::Status CheckNoWorkerDrains() const;
  // Whether the job has failed for the loss of a worker: one that ended, froze or was cut off. Also
  // whether it is sound, and a worker drains.
  bool CanRecover() const;
  // Whether it can, and LaunchOptions::max_restarts is not used up.
  bool MayRestart() const;
  // Gets the workers back or, if hosts are gone, takes a plan for the others from `recompile`, or
  // without that from the plan's own model. It loads the newest checkpoint, or starts afresh
  // without one; go on from steps(). If this loses a worker too, the job can recover again. Open
  // steps and communicators end, and notes() and the trace start anew.
  absl::Status Recover(const Recompiler& recompile = {});
  // The plan that it runs now.
  const Plan& plan() const;
  // What a person should know since the last call, such as that a host is slower than planned.
  std::vector<std::string> TakeWarnings();

  // The weights with the model's own names and shapes.
  absl::StatusOr<NamedTensors> Weights(SavedType type = SavedType::kFloat32);
  // The same as a safetensors file, which appears whole or not at all. It needs little memory.
  // For a Hugging Face model, one named model.safetensors gets the rest of its folder too.
  absl::Status SaveWeights(const std::string& path, SavedType type = SavedType::kFloat32);

  // Any weights, buffers and optimizer's state, by name. The second skips what no device holds.
  absl::Status ReadState(const std::vector<std::string>& names, const StateSink& sink);
  absl::Status WriteState(const SuppliedState& state);

  // Writes `trace_file` now, so that an error can be reported. It does nothing without that option,
  // and also works after a failure.
  absl::Status SaveTrace();

  // A communicator whose ranks are the devices of those stages, in order and each once. It uses the
  // job's own transports and changes none of its state. A job has room for 64 different lists of
  // stages.
  absl::StatusOr<JobCommunicator> OpenCommunicator(const std::vector<int>& stages);

 private:
  friend absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options);
  friend class Trainer;
  explicit Job(std::shared_ptr<RunningJob> running);
  // Recovers until the job runs or no restart is left. It warns of `cause` first.
  absl::Status Restart(absl::Status cause);

  std::shared_ptr<RunningJob> running_;  // Its communicators hold weak pointers.
};

// Gets a worker for each of the plan's hosts, and gives the devices their
// programs and weights. What can be checked without a worker is checked first.
absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options = {});

struct CheckpointSettings {
  // CheckpointOptions::settings, and "batch", "seed", "loss", "optimizer" and "precision".
  std::map<std::string, std::string> values;
  bool is_complete = false;  // Early checkpoints have only those five.
};

// Those of the newest checkpoint in a folder whose manifest can be read, if there is one.
std::optional<CheckpointSettings> ReadCheckpointSettings(const std::string& folder);

// Passes all of one checkpoint's tensors to `sink`. It starts no worker. Returns its attachment.
absl::StatusOr<std::string> ReadCheckpoint(const std::string& checkpoint, const StateSink& sink);

// Writes the weights of a checkpoint, or of the newest whole one in a folder of them, as
// Job::SaveWeights would. It starts no worker. Returns notes, as Job::notes does.
absl::StatusOr<std::vector<std::string>> ExtractWeights(const std::string& checkpoint,
                                                        const std::string& path,
                                                        SavedType type = SavedType::kFloat32);

}  // namespace pipeshard
