#include "pipeshard/launcher/cli/training_loop.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/cli/evaluation.h"
#include "pipeshard/launcher/cli/interrupt.h"
#include "pipeshard/launcher/cli/progress.h"
#include "pipeshard/launcher/data_prefetcher.h"

namespace pipeshard::cli {
namespace {

bool IsMultiple(int64_t step, std::optional<int64_t> period) {
  return period && step % *period == 0;
}

std::string HowToResume(int64_t step, const RunFlags& flags) {
  return absl::StrCat("step ", step, " is saved in ", flags.launch.checkpoints.folder,
                      "; go on with --resume");
}

}  // namespace

TrainingLoop::TrainingLoop(Job& job, Restarts& restarts, const proto::Plan& plan,
                           const TrainingData& data, const RunFlags& flags,
                           std::optional<MetricsFile> metrics)
    : job_(job),
      restarts_(restarts),
      plan_(plan),
      data_(data),
      flags_(flags),
      metrics_(std::move(metrics)) {
  if (job.steps() > 0) saved_step_ = job.steps();
}

bool TrainingLoop::EvaluatesAfter(int64_t step) const {
  return data_.held_out && (step == last_step_ || IsMultiple(step, flags_.eval_every));
}

bool TrainingLoop::SavesAfter(int64_t step) const {
  return step != last_step_ && IsMultiple(step, flags_.checkpoint_every);
}

absl::Status TrainingLoop::Run(int64_t last_step) {
  last_step_ = last_step;
  while (true) {
    const absl::Status status = TakeSteps();
    tally_.FlushWarnings();
    const absl::Status cause = status.ok() ? stop_ : status;
    if (!absl::IsUnavailable(cause) || !restarts_.AreDue()) {
      RETURN_IF_ERROR(restarts_.Explain(status));
      break;
    }
    if (job_.failure().ok()) SaveOrWarn();
    RETURN_IF_ERROR(Restart(job_.failure().ok() ? cause : job_.failure()));
  }
  // Whoever ends a job often signals its workers too.
  if (IsInterrupted() && (stop_.ok() || (absl::IsUnavailable(stop_) && job_.failure().ok()))) {
    stop_ = absl::CancelledError("interrupted");
  }
  return stop_.ok() ? tally_.CheckLearnt() : restarts_.Explain(StopEarly(stop_));
}

absl::Status TrainingLoop::Restart(const absl::Status& cause) {
  DeferInterrupts(false);
  const absl::Status recovered = restarts_.Recover(cause);
  if (!recovered.ok() && saved_step_) {
    return {recovered.code(),
            absl::StrCat(recovered.message(), "\n", HowToResume(*saved_step_, flags_))};
  }
  RETURN_IF_ERROR(recovered);
  stop_ = absl::OkStatus();
  if (saved_step_ != job_.steps()) saved_path_.clear();
  saved_step_ = job_.steps() > 0 ? std::optional(job_.steps()) : std::nullopt;
  if (metrics_) metrics_->GoBackTo(job_.steps());
  return absl::OkStatus();
}

absl::Status TrainingLoop::TakeSteps() {
  DeferInterrupts(HasCheckpoints());
  if (job_.steps() == last_step_ && data_.held_out) stop_ = Evaluate().status();
  Prefetcher prefetcher([this](int64_t step) { return data_.training.ReadBatch(step); },
                        job_.steps(), last_step_);
  Progress progress("step", job_.steps(), last_step_);
  int64_t submitted = job_.steps();
  // One step is sent ahead, but not past a step after which the job must be idle.
  const auto may_submit = [&] {
    if (submitted == last_step_ || IsInterrupted()) return false;
    stop_.Update(job_.CheckNoWorkerDrains());
    if (!stop_.ok()) return false;
    const int64_t open = submitted - job_.steps();
    return open == 0 || (open == 1 && !EvaluatesAfter(submitted) && !SavesAfter(submitted));
  };
  while (true) {
    while (may_submit()) {
      const absl::StatusOr<NamedTensors> batch = prefetcher.Next();
      stop_ = batch.status();
      if (!batch.ok()) break;
      RETURN_IF_ERROR(job_.Submit(*batch));
      ++submitted;
    }
    if (submitted == job_.steps()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const StepResult result, job_.Wait());
    if (result.step > tallied_step_) tally_.Add(result);
    tallied_step_ = std::max(tallied_step_, result.step);
    for (const std::string& warning : job_.TakeWarnings()) PrintWarning(warning);
    progress.Show(result.step, absl::StrFormat("loss %#.5g  ", result.loss));
    EndStep(result);
  }
}

// The line of metrics comes before the checkpoint, so that a resumed run misses none.
void TrainingLoop::EndStep(const StepResult& result) {
  absl::StatusOr<std::optional<double>> loss = std::nullopt;
  if (EvaluatesAfter(result.step)) loss = Evaluate();
  stop_.Update(loss.status());
  if (metrics_) metrics_->Append(result, loss.value_or(std::nullopt));
  if (SavesAfter(result.step) && stop_.ok()) SaveOrWarn();
}

// A failure of the job itself is told by whatever uses it next.
void TrainingLoop::SaveOrWarn() {
  const absl::Status saved = SaveCheckpoint();
  if (saved.ok() || !job_.failure().ok()) return;
  PrintWarning(
      absl::StrCat("the checkpoint of step ", job_.steps(), " was not saved: ", saved.message()));
}

absl::StatusOr<std::optional<double>> TrainingLoop::Evaluate() {
  const int64_t all = data_.held_out->batches();
  ASSIGN_OR_RETURN(held_out_loss_, MeanLoss(job_, plan_, *data_.held_out,
                                            std::min(all, flags_.eval_batches.value_or(all))));
  if (held_out_loss_ && job_.steps() != last_step_) {
    PrintNote(absl::StrFormat("step %d  held-out loss %#.5g\n", job_.steps(), *held_out_loss_));
  }
  return held_out_loss_;
}

absl::Status TrainingLoop::SaveCheckpoint() {
  if (!HasCheckpoints() || saved_step_ == job_.steps()) return absl::OkStatus();
  ASSIGN_OR_RETURN(saved_path_, job_.SaveCheckpoint());
  saved_step_ = job_.steps();
  return absl::OkStatus();
}

absl::Status TrainingLoop::StopEarly(const absl::Status& cause) {
  if (!HasCheckpoints()) return cause;
  const absl::Status saved = SaveCheckpoint();
  if (saved == cause) return cause;  // The job itself has failed.
  const std::string sequel =
      saved.ok() ? HowToResume(job_.steps(), flags_)
                 : absl::StrCat("step ", job_.steps(), " was not saved: ", saved.message());
  return {cause.code(), absl::StrCat(cause.message(), "\n", sequel)};
}

std::string TrainingLoop::Outcome() const {
  std::string text = tally_.ToString();
  if (held_out_loss_) absl::StrAppendFormat(&text, "Held-out loss %#.5g\n", *held_out_loss_);
  if (!saved_path_.empty() && saved_step_ == job_.steps()) {
    absl::StrAppend(&text, "Saved the checkpoint ", saved_path_, "\n");
  }
  return text;
}

}  // namespace pipeshard::cli
