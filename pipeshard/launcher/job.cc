#include "pipeshard/launcher/job.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "pipeshard/base/file.h"
#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/launcher/checkpoint/checkpointer.h"
#include "pipeshard/launcher/checkpoint/settings.h"
#include "pipeshard/launcher/control/collective_call.h"
#include "pipeshard/launcher/control/cut_links.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/control/slow_hosts.h"
#include "pipeshard/launcher/control/stop_report.h"
#include "pipeshard/launcher/job_settings.h"
#include "pipeshard/launcher/recovery.h"
#include "pipeshard/launcher/tensors/model_folder.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/launcher/tensors/output_reads.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {
namespace {

using Fetches = std::map<std::string, float>;

absl::Status CheckFetched(const Fetches& fetches, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (fetches.contains(name)) continue;
    return absl::InternalError(absl::StrCat("no worker reported the step's '", name, "'"));
  }
  return absl::OkStatus();
}

// Hosts get new numbers when one is gone, so a number alone may mislead.
std::vector<std::string> NamesOfHosts(const WorkerLease& lease) {
  std::vector<std::string> names;
  for (const Endpoint& endpoint : lease.endpoints()) {
    names.push_back(absl::StrCat("host ", names.size(), " (", endpoint.address, ")"));
  }
  return names;
}

absl::StatusOr<std::optional<Checkpointer>> OpenCheckpoints(const proto::Plan& plan,
                                                            const LaunchOptions& options,
                                                            std::optional<Checkpointer> earlier) {
  if (options.checkpoints.folder.empty()) {
    if (options.checkpoints.resume) return InvalidArgument("resuming needs a checkpoint folder");
    return std::optional<Checkpointer>();
  }
  if (FindProgram(plan, kTrainProgram) == nullptr) {
    return InvalidArgument("a plan for inference has no checkpoints");
  }
  ASSIGN_OR_RETURN(Checkpointer checkpointer, earlier ? std::move(*earlier).Reopen(plan, options)
                                                      : Checkpointer::Open(plan, options));
  return std::optional(std::move(checkpointer));
}

}  // namespace

// One attempt of a job: a plan on one set of workers.
class Job::Running {
 public:
  // Checks all that needs no worker. `earlier` is the checkpointer of the attempt before.
  static absl::StatusOr<std::shared_ptr<Running>> Create(std::shared_ptr<Attempts> attempts,
                                                         const Plan& plan,
                                                         std::optional<Checkpointer> earlier) {
    const proto::Plan& message = PlanAccess::Message(plan);
    const LaunchOptions& options = attempts->options();
    ASSIGN_OR_RETURN(JobSettings settings, JobSettings::Create(message, options));
    if (!options.trace_file.empty()) {
      RETURN_IF_ERROR(AtomicFile::Create(options.trace_file, 0).status());
    }
    ASSIGN_OR_RETURN(OutputReads outputs, OutputReads::Create(message));
    ASSIGN_OR_RETURN(ModelState state, ModelState::Open(message, options.model_path,
                                                        options.weights, options.weights_file));
    ASSIGN_OR_RETURN(std::optional<Checkpointer> checkpointer,
                     OpenCheckpoints(message, options, std::move(earlier)));
    return std::make_shared<Running>(std::move(attempts), plan, std::move(settings),
                                     std::move(state), std::move(outputs), std::move(checkpointer));
  }

  Running(std::shared_ptr<Attempts> attempts, Plan plan, JobSettings settings, ModelState state,
          OutputReads outputs, std::optional<Checkpointer> checkpointer)
      : attempts_(std::move(attempts)),
        owner_(std::move(plan)),
        plan_(PlanAccess::Message(owner_)),
        settings_(std::move(settings)),
        state_(std::move(state)),
        outputs_(std::move(outputs)),
        checkpointer_(std::move(checkpointer)) {}

  ~Running() {
    EndWorkers();
    if (!trace_is_saved_) SaveTrace().IgnoreError();
  }

  const Plan& plan() const { return owner_; }
  const absl::Status& failure() const { return failure_; }
  int64_t steps() const { return position_.steps; }
  int non_finite_steps() const { return position_.non_finite_steps; }
  const std::string& model_path() const {
    const std::string& moved = attempts_->options().model_path;
    return moved.empty() ? plan_.model_path() : moved;
  }
  const std::vector<std::string>& notes() const { return notes_; }

  absl::Status Start() {
    if (const absl::Status status = StartWorkers(); !status.ok()) Fail(status);
    return failure_;
  }

  absl::Status CheckNoWorkerDrains() const {
    const std::vector<int> hosts = group_ != nullptr ? group_->DrainingHosts() : std::vector<int>();
    if (hosts.empty()) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("the worker of host ", hosts.front(), " has been told to end"));
  }

  bool CanRecover() const {
    if (has_given_up_) return false;
    return failure_.ok() ? !CheckNoWorkerDrains().ok() : absl::IsUnavailable(failure_);
  }

  // Ends this attempt. If there can be no next one, that is the job's last failure.
  absl::StatusOr<std::shared_ptr<Running>> CreateNext(const Recompiler& recompile) {
    EndWorkers();
    has_given_up_ = true;
    const absl::StatusOr<Plan> plan = attempts_->PlanNext(owner_, failure_, recompile);
    absl::StatusOr<std::shared_ptr<Running>> next =
        plan.ok() ? Create(attempts_, *plan, std::exchange(checkpointer_, {})) : plan.status();
    failure_ = next.status();
    return next;
  }

  std::vector<std::string> TakeWarnings() { return slow_hosts_.TakeWarnings(); }

  absl::Status CheckIdle() const {
    RETURN_IF_ERROR(failure_);
    if (pending_.empty()) return absl::OkStatus();
    return absl::FailedPreconditionError("a step is still open; call Wait for each Submit first");
  }

  absl::Status Submit(const NamedTensors& batch) {
    ASSIGN_OR_RETURN(const proto::Program* program, ProgramToRun(kTrainProgram));
    if (pending_.empty()) step_clock_.Restart();
    InputValues values = settings_.ForStep(NextStep());
    RETURN_IF_ERROR(At("the batch", AddBatch(plan_, batch, values)));
    pending_.push_back({group_->StartProgram(*program, values, absl::StrCat("step ", NextStep()))});
    return absl::OkStatus();
  }

  absl::StatusOr<StepResult> Wait() {
    RETURN_IF_ERROR(CheckPending(kTrainProgram));
    return FailUnlessOk(EndStep());
  }

  absl::StatusOr<Evaluation> Evaluate(const NamedTensors& batch) {
    ASSIGN_OR_RETURN(const proto::Program* program, ProgramToRun(kEvaluateProgram));
    RETURN_IF_ERROR(CheckIdle());
    InputValues values = settings_.WithoutTraining(position_.steps);
    RETURN_IF_ERROR(At("the batch", AddBatch(plan_, batch, values)));
    return FailUnlessOk(RunEvaluation(*program, values));
  }

  absl::Status SubmitInference(const NamedTensors& batch) {
    ASSIGN_OR_RETURN(const proto::Program* program, ProgramToRun(kInferProgram));
    InputValues values = settings_.WithoutTraining(/*steps=*/0);
    ASSIGN_OR_RETURN(const int64_t rows, At("the batch", AddShortBatch(plan_, batch, values)));
    RETURN_IF_ERROR(At("the batch", outputs_.CheckRows(rows)));
    const std::string name = absl::StrCat("batch ", NextStep());
    pending_.push_back({group_->StartProgram(*program, values, name, outputs_.requests()), rows});
    return absl::OkStatus();
  }

  absl::StatusOr<NamedTensors> WaitForOutputs() {
    RETURN_IF_ERROR(CheckPending(kInferProgram));
    return FailUnlessOk(EndInference());
  }

  absl::StatusOr<std::string> SaveCheckpoint() {
    RETURN_IF_ERROR(CheckIdle());
    if (!checkpointer_) return InvalidArgument("the job was launched without a checkpoint folder");
    absl::StatusOr<std::string> path = checkpointer_->Save(*group_, state_, position_);
    return absl::IsDataLoss(path.status()) ? path : FailUnlessOk(path);
  }

  absl::Status SaveTrace() {
    if (!trace_) return absl::OkStatus();
    RETURN_IF_ERROR(trace_->Write(trace_file_));
    trace_is_saved_ = true;
    return trace_error_;
  }

  // An error of the sink's own, such as a full disk, leaves the job running.
  absl::Status Download(const ModelState::Sink& sink) {
    RETURN_IF_ERROR(CheckIdle());
    absl::Status sink_status;
    absl::Status status = state_.Download(*group_, [&](const auto&... piece) {
      sink_status = sink(piece...);
      return sink_status;
    });
    if (status.ok() || !sink_status.ok()) return status;
    Fail(status);
    return failure_;
  }

  absl::StatusOr<const MeshSpan*> SpanOf(const std::vector<int>& stages) {
    RETURN_IF_ERROR(failure_);
    const auto known = std::ranges::find(spans_, stages, &MeshSpan::stages);
    if (known != spans_.end()) return &*known;
    ASSIGN_OR_RETURN(std::vector<GroupRank> ranks, RanksOfStages(plan_, stages));
    if (spans_.size() == kMaxJobCommunicators) {
      return InvalidArgument("a job's communicators can span at most ", kMaxJobCommunicators,
                             " different lists of stages");
    }
    return &spans_.emplace_back(
        MeshSpan{static_cast<int>(spans_.size()), stages, std::move(ranks)});
  }

  absl::StatusOr<std::vector<RankResults>> Communicate(const MeshSpan& span,
                                                       absl::Span<const JobCollective> batch) {
    RETURN_IF_ERROR(CheckIdle());
    ASSIGN_OR_RETURN(const CollectiveCall call, CollectiveCall::Create(plan_, span, batch));
    return FailUnlessOk(call.Run(*group_));
  }

 private:
  struct Pending {
    ProgramRun run;
    int64_t rows = 0;  // Of a batch to infer, without its padding.
  };

  absl::Status StartWorkers() {
    const LaunchOptions& options = attempts_->options();
    trace_file_ = options.trace_file;
    ASSIGN_OR_RETURN(group_, attempts_->FormGroup(plan_));
    notes_ = group_->notes();
    slow_hosts_ = SlowHosts(PlannedComputeSeconds(plan_), NamesOfHosts(group_->lease()));
    if (!trace_file_.empty()) {
      ASSIGN_OR_RETURN(Trace trace, group_->BeginTrace());
      trace_.emplace(std::move(trace));
    }
    RETURN_IF_ERROR(CreateState());
    if (!checkpointer_) return state_.Upload(*group_, /*restored=*/{});
    ASSIGN_OR_RETURN(const Checkpointer::Restored restored,
                     checkpointer_->Restore(*group_, [this] { return CreateState(); }));
    position_ = restored.position;
    if (trace_) trace_->StartAfter(position_.steps);
    for (const std::string& note : checkpointer_->notes()) notes_.push_back(note);
    return state_.Upload(*group_, restored.states);
  }

  absl::Status CreateState() {
    ProgramRun run =
        group_->StartProgram(*FindProgram(plan_, kCreateStateProgram),
                             settings_.WithoutTraining(/*steps=*/0), "creating the state");
    return run.Wait().status();
  }

  absl::StatusOr<const proto::Program*> ProgramToRun(const char* name) const {
    RETURN_IF_ERROR(failure_);
    if (const proto::Program* program = FindProgram(plan_, name)) return program;
    return InvalidArgument("the plan cannot ", name, ": it was compiled for ",
                           FindProgram(plan_, kTrainProgram) != nullptr ? "training" : "inference");
  }

  absl::Status CheckPending(const char* program) const {
    RETURN_IF_ERROR(ProgramToRun(program).status());
    if (pending_.empty()) return absl::FailedPreconditionError("no step has been submitted");
    return absl::OkStatus();
  }

  int64_t NextStep() const { return position_.steps + std::ssize(pending_) + 1; }

  absl::StatusOr<Evaluation> RunEvaluation(const proto::Program& program,
                                           const InputValues& values) {
    ASSIGN_OR_RETURN(const Fetches fetches,
                     group_->StartProgram(program, values, "evaluation").Wait());
    RETURN_IF_ERROR(CheckFetched(fetches, {kLossFetch}));
    const auto labels = fetches.find(kLabelCountFetch);
    return Evaluation{fetches.at(kLossFetch), labels != fetches.end()
                                                  ? labels->second
                                                  : static_cast<double>(plan_.batch())};
  }

  absl::StatusOr<NamedTensors> EndInference() {
    Pending& first = pending_.front();
    RETURN_IF_ERROR(first.run.Wait().status());
    absl::StatusOr<NamedTensors> outputs = outputs_.Join(first.run.responses(), first.rows);
    EndFirstRun();
    ++position_.steps;
    return outputs;
  }

  absl::StatusOr<StepResult> EndStep() {
    ASSIGN_OR_RETURN(const Fetches fetches, pending_.front().run.Wait());
    const double seconds = step_clock_.Restart();
    WatchPace(pending_.front().run, seconds);
    EndFirstRun();
    RETURN_IF_ERROR(CheckFetched(fetches, {kLossFetch, kGradNormFetch, kUpdatedFetch}));
    const int64_t step = ++position_.steps;
    const StepResult result = {.step = step,
                               .loss = fetches.at(kLossFetch),
                               .grad_norm = fetches.at(kGradNormFetch),
                               .lr = settings_.RateOf(step),
                               .skipped = fetches.at(kUpdatedFetch) == 0,
                               .seconds = seconds};
    RETURN_IF_ERROR(CountNonFinite(result));
    return result;
  }

  // Devices that share cores slow each other down as the scheduler pleases.
  void WatchPace(const ProgramRun& run, double seconds) {
    if (group_->lease().cores_are_shared()) return;
    std::map<int, double> compute_seconds;
    for (const auto& [host, response] : run.responses()) {
      compute_seconds.insert(response->compute_seconds().begin(),
                             response->compute_seconds().end());
    }
    slow_hosts_.AddStep(seconds, compute_seconds);
  }

  // A step without labels says nothing either way.
  absl::Status CountNonFinite(const StepResult& result) {
    if (std::isfinite(result.loss) && std::isfinite(result.grad_norm)) {
      if (!result.skipped) position_.non_finite_steps = 0;
    } else if (position_.non_finite_steps++ >= kMaxNonFiniteSteps - 1 &&
               attempts_->options().fails_when_not_finite) {
      return absl::AbortedError(absl::StrCat(
          "stopped at step ", result.step, ": the loss or the gradients were not finite in ",
          kMaxNonFiniteSteps, " steps in a row; lower the learning rate, or look for NaN and ",
          "infinity in the data"));
    }
    return absl::OkStatus();
  }

  void EndFirstRun() {
    if (trace_) trace_error_.Update(pending_.front().run.EndInto(*trace_));
    trace_is_saved_ = false;
    pending_.pop_front();
  }

  // The steps that are open have gone some way, which only their workers know.
  void EndWorkers() {
    const bool has_open_steps = !pending_.empty();
    while (!pending_.empty()) EndFirstRun();
    if (trace_ && has_open_steps) trace_error_.Update(group_->CollectLatestStep(*trace_));
    group_.reset();
  }

  void Fail(const absl::Status& status) {
    failure_ = group_ != nullptr ? StopAndReport(*group_, status) : status;
    EndWorkers();
  }

  template <typename Result>
  absl::StatusOr<Result> FailUnlessOk(absl::StatusOr<Result> result) {
    if (result.ok()) return result;
    Fail(result.status());
    return failure_;
  }

  const std::shared_ptr<Attempts> attempts_;  // Its provider outlives the group's lease.
  const Plan owner_;
  const proto::Plan& plan_;
  JobSettings settings_;
  ModelState state_;
  OutputReads outputs_;
  std::optional<Checkpointer> checkpointer_;
  SlowHosts slow_hosts_;
  std::unique_ptr<PhysicalMeshGroup> group_;
  std::deque<Pending> pending_;
  std::deque<MeshSpan> spans_;
  absl::Status failure_;
  bool has_given_up_ = false;
  std::string trace_file_;
  std::optional<Trace> trace_;
  absl::Status trace_error_;    // A fault in the trace does not stop training.
  bool trace_is_saved_ = true;  // Until a step ends, so that a failed launch replaces no file.
  Stopwatch step_clock_;
  JobPosition position_;
  std::vector<std::string> notes_;
};

Job::Job(std::shared_ptr<Running> running) : running_(std::move(running)) {}
Job::Job(Job&& other) noexcept = default;
Job& Job::operator=(Job&& other) noexcept = default;
Job::~Job() = default;

absl::StatusOr<StepResult> Job::Step(const NamedTensors& batch) {
  RETURN_IF_ERROR(running_->CheckIdle());
  RETURN_IF_ERROR(Submit(batch));
  return Wait();
}

absl::Status Job::Submit(const NamedTensors& batch) { return running_->Submit(batch); }

absl::StatusOr<StepResult> Job::Wait() { return running_->Wait(); }

absl::StatusOr<Evaluation> Job::Evaluate(const NamedTensors& batch) {
  return running_->Evaluate(batch);
}

absl::StatusOr<NamedTensors> Job::Infer(const NamedTensors& batch) {
  RETURN_IF_ERROR(running_->CheckIdle());
  RETURN_IF_ERROR(SubmitInference(batch));
  return WaitForOutputs();
}

absl::Status Job::SubmitInference(const NamedTensors& batch) {
  return running_->SubmitInference(batch);
}

absl::StatusOr<NamedTensors> Job::WaitForOutputs() { return running_->WaitForOutputs(); }

int64_t Job::steps() const { return running_->steps(); }

int Job::non_finite_steps() const { return running_->non_finite_steps(); }

const std::vector<std::string>& Job::notes() const { return running_->notes(); }

absl::StatusOr<std::string> Job::SaveCheckpoint() { return running_->SaveCheckpoint(); }

absl::StatusOr<NamedTensors> Job::Weights(SavedType type) {
  NamedTensors weights;
  for (const auto& [name, saved] : SavedTypes(PlanAccess::Message(plan()), type))
    weights[name] = Tensor(saved);
  RETURN_IF_ERROR(
      running_->Download([&](const std::string& name, int64_t first_element, const Tensor& piece) {
        Tensor& whole = weights.at(name);
        const Tensor converted = piece.As(whole.dtype());
        std::ranges::copy(converted.bytes(),
                          whole.bytes().begin() + first_element * SizeOf(whole.dtype()));
        return absl::OkStatus();
      }));
  return weights;
}

absl::Status Job::SaveWeights(const std::string& path, SavedType type) {
  ASSIGN_OR_RETURN(SafetensorsWriter writer,
                   SafetensorsWriter::Create(path, SavedTypes(PlanAccess::Message(plan()), type)));
  RETURN_IF_ERROR(running_->Download(std::bind_front(&SafetensorsWriter::Write, &writer)));
  RETURN_IF_ERROR(PrepareModelFolder(path, running_->model_path(), type));
  return writer.Commit();
}

absl::Status Job::SaveTrace() { return running_->SaveTrace(); }

absl::StatusOr<JobCommunicator> Job::OpenCommunicator(const std::vector<int>& stages) {
  ASSIGN_OR_RETURN(const MeshSpan* span, running_->SpanOf(stages));
  const auto run =
      [job = std::weak_ptr(running_),
       span](absl::Span<const JobCollective> batch) -> absl::StatusOr<std::vector<RankResults>> {
    if (const std::shared_ptr<Running> running = job.lock())
      return running->Communicate(*span, batch);
    return absl::FailedPreconditionError("the communicator's job has ended, or has restarted");
  };
  return JobCommunicator(static_cast<int>(span->ranks.size()), run);
}

absl::Status Job::failure() const { return running_->failure(); }

absl::Status Job::CheckNoWorkerDrains() const { return running_->CheckNoWorkerDrains(); }

bool Job::CanRecover() const { return running_->CanRecover(); }

absl::Status Job::Recover(const Recompiler& recompile) {
  if (!CanRecover()) {
    return failure().ok() ? absl::FailedPreconditionError("the job has lost no worker") : failure();
  }
  const auto start_next = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(running_, running_->CreateNext(recompile));
    return running_->Start();
  };
  // Only a new connection shows that a link between two workers is still cut.
  const absl::Status status = start_next();
  return HostsCutFromPeers(status).empty() ? status : start_next();
}

const Plan& Job::plan() const { return running_->plan(); }

std::vector<std::string> Job::TakeWarnings() { return running_->TakeWarnings(); }

absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options) {
  ASSIGN_OR_RETURN(std::shared_ptr<Attempts> attempts,
                   Attempts::Create(WithCheckpointSettings(options)));
  ASSIGN_OR_RETURN(std::shared_ptr<Job::Running> running,
                   Job::Running::Create(std::move(attempts), plan, std::nullopt));
  const absl::Status status = running->Start();
  if (!status.ok() && !(options.keeps_failed_launch && running->CanRecover())) return status;
  return Job(std::move(running));
}

}  // namespace pipeshard
