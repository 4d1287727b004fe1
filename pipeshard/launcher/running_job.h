// One attempt of a job: a plan on one set of workers. Its calls are those of Job.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "pipeshard/base/stopwatch.h"
#include "pipeshard/launcher/attempts.h"
#include "pipeshard/launcher/checkpoint/checkpointer.h"
#include "pipeshard/launcher/control/collective_call.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/control/slow_hosts.h"
#include "pipeshard/launcher/program_cache.h"
#include "pipeshard/launcher/tensors/model_state.h"

namespace pipeshard {

class RunningJob {
 public:
  struct Batch {
    const NamedTensors& tensors;
    Variant variant = {};
  };

  // Checks all that needs no worker. `earlier` is the checkpointer of the attempt before.
  static absl::StatusOr<std::shared_ptr<RunningJob>> Create(std::shared_ptr<Attempts> attempts,
                                                            const Plan& plan,
                                                            std::optional<Checkpointer> earlier);
  ~RunningJob();

  // In running_job.cc: the workers, the state and failure.
  absl::Status Start();
  absl::Status CheckNoWorkerDrains() const;
  bool CanRecover() const;
  // Ends this attempt. If there can be no next one, that is the job's last failure.
  absl::StatusOr<std::shared_ptr<RunningJob>> CreateNext(const Recompiler& recompile);
  absl::Status CheckIdle() const;
  absl::Status SaveCheckpoint(const std::string& attachment, bool may_go_on);
  absl::Status SaveTrace();
  absl::Status Download(const std::vector<std::string>& names, const StateSink& sink);
  absl::Status Overwrite(const SuppliedState& state);
  absl::StatusOr<const MeshSpan*> SpanOf(const std::vector<int>& stages);
  absl::StatusOr<std::vector<RankResults>> Communicate(const MeshSpan& span,
                                                       absl::Span<const JobCollective> batch);

  // In running_steps.cc: runs of programs.
  absl::Status Submit(absl::Span<const Batch> batches);
  absl::StatusOr<StepResult> Wait();
  absl::StatusOr<Evaluation> Evaluate(const NamedTensors& batch);
  absl::Status SubmitInference(const NamedTensors& batch);
  absl::StatusOr<NamedTensors> WaitForOutputs();
  absl::StatusOr<NamedTensors> InferVariant(const Batch& batch);
  absl::StatusOr<double> ReadGradients(const Batch& batch, const StateSink& sink);

  Attempts& attempts() const { return *attempts_; }
  const Plan& plan() const { return programs_.first()->owner; }
  const absl::Status& failure() const { return failure_; }
  const JobPosition& position() const { return position_; }
  const std::vector<std::string>& notes() const { return notes_; }
  std::vector<std::string> TakeWarnings() { return slow_hosts_.TakeWarnings(); }

 private:
  using Fetches = std::map<std::string, float>;

  struct BatchRun {
    SharedPrograms programs;
    ProgramRun run;
    std::optional<Fetches> fetches = {};  // Once it has ended.
  };
  // A step, or a batch to infer.
  struct Pending {
    std::vector<BatchRun> runs;
    double lr = 0;
    int64_t rows = 0;  // Of a batch to infer, without its padding.
  };

  RunningJob(std::shared_ptr<Attempts> attempts, ProgramCache programs, ModelState state,
             std::optional<Checkpointer> checkpointer);

  absl::Status StartWorkers();
  absl::Status CreateState();
  absl::Status EndSave(bool abandons = false);
  // Ends a save in the background, if there is one. Without `waits`, only if it is over.
  absl::Status EndBackgroundSave(bool waits);
  void EndFirstPending();
  void EndWorkers();
  void Fail(const absl::Status& status);
  template <typename Result>
  absl::StatusOr<Result> FailUnlessOk(absl::StatusOr<Result> result) {
    if (result.ok()) return result;
    Fail(result.status());
    return failure_;
  }

  // Runs `read` with a sink whose own errors, such as a full disk, leave the job running.
  absl::Status ReadInto(const StateSink& sink,
                        absl::FunctionRef<absl::Status(const StateSink&)> read);

  absl::Status CheckCan(const char* program) const;
  absl::Status CheckPending(const char* program) const;
  int64_t NextStep() const { return position_.steps + std::ssize(pending_) + 1; }
  absl::StatusOr<SharedPrograms> ProgramsFor(const Batch& batch, bool accumulates);
  bool LacksOnlyRows(const NamedTensors& batch) const;
  absl::Status AwaitRuns(Pending& pending);
  absl::Status AwaitAllRuns();
  absl::Status MakeRoomFor(const Programs& programs);
  absl::Status Load(const Programs& programs);
  absl::StatusOr<Evaluation> EvaluateWith(const Programs& programs, const NamedTensors& batch);
  // It does not wait, and is no step.
  absl::StatusOr<ProgramRun> StartAside(const Programs& programs, const char* program,
                                        const NamedTensors& batch);
  absl::StatusOr<StepResult> EndStep();
  void WatchPace(const ProgramRun& run, double seconds);
  absl::Status CountNonFinite(const StepResult& result);

  const std::shared_ptr<Attempts> attempts_;  // Its provider outlives the group's lease.
  ProgramCache programs_;
  const proto::Plan& plan_;
  ModelState state_;
  std::optional<Checkpointer> checkpointer_;
  SlowHosts slow_hosts_;
  std::unique_ptr<PhysicalMeshGroup> group_;
  std::deque<Pending> pending_;
  std::deque<MeshSpan> spans_;
  absl::Status failure_;
  bool has_given_up_ = false;
  std::optional<Trace> trace_;
  absl::Status trace_error_;    // A fault in the trace does not stop training.
  bool trace_is_saved_ = true;  // Until a step ends, so that a failed launch replaces no file.
  Stopwatch step_clock_;
  JobPosition position_;
  std::vector<std::string> notes_;
};

}  // namespace pipeshard
