#include "pipeshard/launcher/job.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <utility>

#include "pipeshard/base/file.h"
#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/collective_call.h"
#include "pipeshard/launcher/local_workers.h"
#include "pipeshard/launcher/model_state.h"
#include "pipeshard/launcher/physical_mesh.h"
#include "pipeshard/launcher/stopwatch.h"
#include "pipeshard/plan/plan_access.h"

namespace pipeshard {
namespace {

absl::StatusOr<Settings> ChooseSettings(const proto::Plan& plan, const LaunchOptions& options) {
  Settings given = {{kSeedSetting, options.seed}};
  for (const auto& [name, value] : {std::pair(kLearningRateSetting, options.lr),
                                    std::pair(kWeightDecaySetting, options.weight_decay),
                                    std::pair(kClipNormSetting, options.clip_norm)}) {
    if (!value) continue;
    if (!(*value >= 0 && *value <= std::numeric_limits<float>::max())) {
      return InvalidArgument(name + 1, " must be finite and at least 0, not ", *value);
    }
    given[name] = *value;
  }
  return CompleteSettings(plan, std::move(given));
}

absl::Status CheckTimeout(double seconds) {
  constexpr double kMaxSeconds = 1e6;
  if (seconds > 0 && seconds <= kMaxSeconds) return absl::OkStatus();
  return InvalidArgument("the timeout must be more than 0 and at most 1000000 seconds, not ",
                         seconds);
}

}  // namespace

class Job::Running {
 public:
  Running(Plan plan, Settings settings, ModelState state)
      : owner_(std::move(plan)),
        plan_(PlanAccess::Message(owner_)),
        settings_(std::move(settings)),
        state_(std::move(state)) {}

  ~Running() {
    EndWorkers();
    if (!trace_is_saved_) SaveTrace().IgnoreError();
  }

  const proto::Plan& plan() const { return plan_; }

  absl::Status Start(WorkerProvider& provider, const LaunchOptions& options) {
    trace_file_ = options.trace_file;
    ASSIGN_OR_RETURN(
        group_, PhysicalMeshGroup::Form(plan_, provider, {options.timeout_seconds, options.cancel},
                                        {options.transport, !trace_file_.empty()}));
    if (!trace_file_.empty()) {
      ASSIGN_OR_RETURN(Trace trace, group_->BeginTrace());
      trace_.emplace(std::move(trace));
    }
    ProgramRun run = group_->StartProgram(*FindProgram(plan_, kCreateStateProgram),
                                          SettingValues(plan_, settings_), "creating the state");
    RETURN_IF_ERROR(run.Wait().status());
    return state_.Upload(*group_);
  }

  absl::Status CheckIdle() const {
    RETURN_IF_ERROR(failure_);
    if (pending_.empty()) return absl::OkStatus();
    return absl::FailedPreconditionError("a step is still open; call Wait for each Submit first");
  }

  absl::Status Submit(const NamedTensors& batch) {
    RETURN_IF_ERROR(failure_);
    if (pending_.empty()) step_clock_.Restart();
    InputValues values = SettingValues(plan_, settings_);
    RETURN_IF_ERROR(At("the batch", AddBatch(plan_, batch, values)));
    const int64_t step = ended_steps_ + std::ssize(pending_) + 1;
    pending_.push_back(group_->StartProgram(*FindProgram(plan_, kTrainProgram), values,
                                            absl::StrCat("step ", step)));
    return absl::OkStatus();
  }

  absl::StatusOr<StepResult> Wait() {
    RETURN_IF_ERROR(failure_);
    if (pending_.empty()) return absl::FailedPreconditionError("no step has been submitted");
    absl::StatusOr<StepResult> result = EndStep();
    if (!result.ok()) Fail(result.status());
    return result;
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
    if (!status.ok() && sink_status.ok()) Fail(status);
    return status;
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
    absl::StatusOr<std::vector<RankResults>> results = call.Run(*group_);
    if (!results.ok()) Fail(results.status());
    return results;
  }

 private:
  absl::StatusOr<StepResult> EndStep() {
    ASSIGN_OR_RETURN(const auto fetches, pending_.front().Wait());
    EndFirstRun();
    for (const char* name : {kLossFetch, kGradNormFetch, kUpdatedFetch}) {
      if (!fetches.contains(name)) {
        return absl::InternalError(absl::StrCat("no worker reported the step's '", name, "'"));
      }
    }
    const StepResult result = {.step = ++ended_steps_,
                               .loss = fetches.at(kLossFetch),
                               .grad_norm = fetches.at(kGradNormFetch),
                               .lr = settings_[kLearningRateSetting],
                               .skipped = fetches.at(kUpdatedFetch) == 0,
                               .seconds = step_clock_.Restart()};
    RETURN_IF_ERROR(CountNonFinite(result));
    return result;
  }

  // A step without labels says nothing either way.
  absl::Status CountNonFinite(const StepResult& result) {
    if (std::isfinite(result.loss) && std::isfinite(result.grad_norm)) {
      if (!result.skipped) non_finite_steps_ = 0;
    } else if (++non_finite_steps_ == kMaxNonFiniteSteps) {
      return absl::AbortedError(absl::StrCat(
          "stopped at step ", result.step, ": the loss or the gradients were not finite in ",
          kMaxNonFiniteSteps, " steps in a row; lower the learning rate, or look for NaN and ",
          "infinity in the data"));
    }
    return absl::OkStatus();
  }

  void EndFirstRun() {
    if (trace_) trace_error_.Update(pending_.front().EndInto(*trace_));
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
    failure_ = status;
    EndWorkers();
  }

  const Plan owner_;
  const proto::Plan& plan_;
  Settings settings_;
  ModelState state_;
  std::unique_ptr<PhysicalMeshGroup> group_;
  std::deque<ProgramRun> pending_;
  std::deque<MeshSpan> spans_;
  absl::Status failure_;
  std::string trace_file_;
  std::optional<Trace> trace_;
  absl::Status trace_error_;  // A fault in the trace does not stop training.
  bool trace_is_saved_ = false;
  Stopwatch step_clock_;
  int64_t ended_steps_ = 0;
  int non_finite_steps_ = 0;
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

absl::StatusOr<NamedTensors> Job::Weights() {
  NamedTensors weights;
  for (const auto& [name, type] : SavedTypes(running_->plan())) weights[name] = Tensor(type);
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

absl::Status Job::SaveWeights(const std::string& path) {
  ASSIGN_OR_RETURN(SafetensorsWriter writer,
                   SafetensorsWriter::Create(path, SavedTypes(running_->plan())));
  RETURN_IF_ERROR(running_->Download(std::bind_front(&SafetensorsWriter::Write, &writer)));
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
    return absl::FailedPreconditionError("the communicator's job has ended");
  };
  return JobCommunicator(static_cast<int>(span->ranks.size()), run);
}

absl::StatusOr<Job> Launch(const Plan& plan, const LaunchOptions& options) {
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckTimeout(options.timeout_seconds));
  if (!options.trace_file.empty())
    RETURN_IF_ERROR(AtomicFile::Create(options.trace_file, 0).status());
  ASSIGN_OR_RETURN(Settings settings, ChooseSettings(message, options));
  ASSIGN_OR_RETURN(ModelState state,
                   ModelState::Open(message, options.model_path, options.weights));
  auto running = std::make_unique<Job::Running>(plan, std::move(settings), std::move(state));
  LocalWorkerProvider provider(options.worker_program);
  RETURN_IF_ERROR(running->Start(provider, options));
  return Job(std::move(running));
}

}  // namespace pipeshard
