#include "pipeshard/launcher/running_job.h"

#include <algorithm>
#include <utility>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/control/failure_report.h"

namespace pipeshard {
namespace {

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

absl::StatusOr<std::shared_ptr<RunningJob>> RunningJob::Create(
    std::shared_ptr<Attempts> attempts, const Plan& plan, std::optional<Checkpointer> earlier) {
  const proto::Plan& message = PlanAccess::Message(plan);
  const LaunchOptions& options = attempts->options();
  if (!options.trace_file.empty()) {
    RETURN_IF_ERROR(AtomicFile::Create(options.trace_file, 0).status());
  }
  ASSIGN_OR_RETURN(ProgramCache programs, ProgramCache::Create(plan));
  ASSIGN_OR_RETURN(ModelState state, ModelState::Open(message, options));
  ASSIGN_OR_RETURN(std::optional<Checkpointer> checkpointer,
                   OpenCheckpoints(message, options, std::move(earlier)));
  return std::shared_ptr<RunningJob>(new RunningJob(std::move(attempts), std::move(programs),
                                                    std::move(state), std::move(checkpointer)));
}

RunningJob::RunningJob(std::shared_ptr<Attempts> attempts, ProgramCache programs, ModelState state,
                       std::optional<Checkpointer> checkpointer)
    : attempts_(std::move(attempts)),
      programs_(std::move(programs)),
      plan_(programs_.first()->plan()),
      state_(std::move(state)),
      checkpointer_(std::move(checkpointer)) {}

RunningJob::~RunningJob() {
  EndBackgroundSave(/*waits=*/true).IgnoreError();
  EndWorkers();
  if (!trace_is_saved_) SaveTrace().IgnoreError();
}

absl::Status RunningJob::Start() {
  if (const absl::Status status = StartWorkers(); !status.ok()) Fail(status);
  return failure_;
}

absl::Status RunningJob::StartWorkers() {
  ASSIGN_OR_RETURN(group_, attempts_->FormGroup(plan_));
  notes_ = group_->notes();
  slow_hosts_ = SlowHosts(PlannedComputeSeconds(plan_), NamesOfHosts(group_->lease()));
  if (!attempts_->options().trace_file.empty()) {
    ASSIGN_OR_RETURN(Trace trace, group_->BeginTrace());
    trace_.emplace(std::move(trace));
  }
  RETURN_IF_ERROR(CreateState());
  Checkpointer::Restored restored;
  if (checkpointer_) {
    ASSIGN_OR_RETURN(restored, checkpointer_->Restore(*group_, [this] { return CreateState(); }));
    for (const std::string& note : checkpointer_->notes()) notes_.push_back(note);
  }
  position_ = restored.position;
  attempts_->settings().Rewind(position_.steps, std::move(restored.numbers));
  std::optional<SavedCheckpoint>& newest = attempts_->checkpoint();
  if (!newest || newest->step != position_.steps) newest = SavedCheckpoint{position_.steps};
  if (position_.steps == 0) newest.reset();
  if (trace_) trace_->StartAfter(position_.steps);
  return state_.Upload(*group_, restored.states);
}

absl::Status RunningJob::CreateState() {
  ProgramRun run = group_->StartProgram({plan_, *FindProgram(plan_, kCreateStateProgram)},
                                        attempts_->settings().WithoutTraining(plan_, /*steps=*/0),
                                        "creating the state");
  return run.Wait().status();
}

absl::Status RunningJob::CheckNoWorkerDrains() const {
  const std::vector<int> hosts = group_ != nullptr ? group_->DrainingHosts() : std::vector<int>();
  if (hosts.empty()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the worker of host ", hosts.front(), " has been told to end"));
}

bool RunningJob::CanRecover() const {
  if (has_given_up_) return false;
  return failure_.ok() ? !CheckNoWorkerDrains().ok() : absl::IsUnavailable(failure_);
}

absl::StatusOr<std::shared_ptr<RunningJob>> RunningJob::CreateNext(const Recompiler& recompile) {
  EndWorkers();
  has_given_up_ = true;
  const absl::StatusOr<Plan> renewed = attempts_->PlanNext(plan(), failure_, recompile);
  absl::StatusOr<std::shared_ptr<RunningJob>> next =
      renewed.ok() ? Create(attempts_, *renewed, std::exchange(checkpointer_, {}))
                   : renewed.status();
  failure_ = next.status();
  return next;
}

absl::Status RunningJob::CheckIdle() const {
  RETURN_IF_ERROR(failure_);
  if (pending_.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a step is still open; call Wait for each Submit first, or under Train use pauses_after");
}

absl::Status RunningJob::SaveCheckpoint(const std::string& attachment, bool may_go_on) {
  RETURN_IF_ERROR(CheckIdle());
  if (!checkpointer_) return InvalidArgument("the job was launched without a checkpoint folder");
  constexpr int64_t kMostAttachedBytes = int64_t{128} << 20;
  if (std::ssize(attachment) > kMostAttachedBytes) {
    return InvalidArgument("a checkpoint's attachment may take 128 MiB, and this one takes more");
  }
  const JobPosition position = {position_.steps, position_.non_finite_steps, attachment};
  RETURN_IF_ERROR(EndBackgroundSave(/*waits=*/true));
  absl::Status status = checkpointer_->StartSave(*group_, state_, position,
                                                 attempts_->settings().numbers(), may_go_on);
  if (const std::string warning = checkpointer_->TakeWarning(); !warning.empty())
    attempts_->Tell(Notice::kWarning, warning);
  if (status.ok() && !checkpointer_->IsWriting()) status = EndSave();
  if (status.ok() || absl::IsDataLoss(status)) return status;
  Fail(status);
  return failure_;
}

absl::Status RunningJob::EndSave(bool abandons) {
  ASSIGN_OR_RETURN(attempts_->checkpoint(), checkpointer_->EndSave(abandons));
  return absl::OkStatus();
}

absl::Status RunningJob::EndBackgroundSave(bool waits) {
  const std::optional<int64_t> step = checkpointer_ ? checkpointer_->open_step() : std::nullopt;
  if (!step || (!waits && checkpointer_->IsWriting())) return failure_;
  if (const absl::Status status = EndSave(); absl::IsDataLoss(status)) {
    attempts_->Tell(Notice::kWarning, absl::StrCat("the checkpoint of step ", *step,
                                                   " was not saved: ", status.message()));
  } else if (!status.ok()) {
    Fail(status);
  }
  return failure_;
}

absl::Status RunningJob::SaveTrace() {
  if (!trace_) return absl::OkStatus();
  RETURN_IF_ERROR(trace_->Write(attempts_->options().trace_file));
  trace_is_saved_ = true;
  return trace_error_;
}

absl::Status RunningJob::ReadInto(const StateSink& sink,
                                  absl::FunctionRef<absl::Status(const StateSink&)> read) {
  absl::Status sink_status;
  absl::Status status = read([&](const std::string& name, int64_t first, const Tensor& piece) {
    return sink_status = sink(name, first, piece);
  });
  if (!status.ok() && sink_status.ok()) Fail(status);
  return failure_.ok() ? status : failure_;
}

absl::Status RunningJob::Download(const std::vector<std::string>& names, const StateSink& sink) {
  RETURN_IF_ERROR(CheckIdle());
  ASSIGN_OR_RETURN(const std::set<int> states, FindStates(plan_, names));
  return ReadInto(sink,
                  [&](const StateSink& own) { return state_.Download(*group_, states, own); });
}

// Once some of it is written, the state is no longer whole.
absl::Status RunningJob::Overwrite(const SuppliedState& state) {
  RETURN_IF_ERROR(CheckIdle());
  ASSIGN_OR_RETURN(const std::set<int> states, FindStates(plan_, state.names));
  RETURN_IF_ERROR(EndBackgroundSave(/*waits=*/true));
  if (checkpointer_) checkpointer_->NoteWritten(states);
  if (const absl::Status status = state_.Overwrite(*group_, states, state.read); !status.ok()) {
    Fail(status);
  }
  return failure_;
}

absl::StatusOr<const MeshSpan*> RunningJob::SpanOf(const std::vector<int>& stages) {
  RETURN_IF_ERROR(failure_);
  const auto known = std::ranges::find(spans_, stages, &MeshSpan::stages);
  if (known != spans_.end()) return &*known;
  ASSIGN_OR_RETURN(std::vector<GroupRank> ranks, RanksOfStages(plan_, stages));
  if (spans_.size() == kMaxJobCommunicators) {
    return InvalidArgument("a job's communicators can span at most ", kMaxJobCommunicators,
                           " different lists of stages");
  }
  return &spans_.emplace_back(MeshSpan{static_cast<int>(spans_.size()), stages, std::move(ranks)});
}

absl::StatusOr<std::vector<RankResults>> RunningJob::Communicate(
    const MeshSpan& span, absl::Span<const JobCollective> batch) {
  RETURN_IF_ERROR(CheckIdle());
  ASSIGN_OR_RETURN(const CollectiveCall call, CollectiveCall::Create(plan_, span, batch));
  return FailUnlessOk(call.Run(*group_));
}

void RunningJob::EndFirstPending() {
  for (BatchRun& each : pending_.front().runs) {
    if (trace_) trace_error_.Update(each.run.EndInto(*trace_));
  }
  trace_is_saved_ = false;
  pending_.pop_front();
}

// The steps that are open have gone some way, which only their workers know.
void RunningJob::EndWorkers() {
  if (checkpointer_ && checkpointer_->open_step()) EndSave(/*abandons=*/true).IgnoreError();
  const bool has_open_steps = !pending_.empty();
  while (!pending_.empty()) EndFirstPending();
  if (trace_ && has_open_steps) trace_error_.Update(group_->CollectLatestStep(*trace_));
  group_.reset();
}

// The one way in which an attempt fails. Only the job's own thread comes here.
void RunningJob::Fail(const absl::Status& status) {
  if (!failure_.ok()) return;
  failure_ = group_ != nullptr ? StopAndReport(*group_, status) : status;
  EndWorkers();
}

}  // namespace pipeshard
