#include "pipeshard/cli/train/training_loop.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/cli/common/progress.h"
#include "pipeshard/cli/train/evaluation.h"
#include "pipeshard/launcher/data/prefetcher.h"

namespace pipeshard::cli {
namespace {

// By what factor a loss must have risen for steps that are not finite to be blamed on the weights.
constexpr double kExplosion = 10;

bool IsMultiple(int64_t step, std::optional<int64_t> period) {
  return period && step % *period == 0;
}

absl::Status WithLine(const absl::Status& status, absl::string_view line) {
  return {status.code(), absl::StrCat(status.message(), "\n", line)};
}

absl::Status Divergence(int64_t step, absl::string_view sign) {
  return absl::AbortedError(
      absl::StrCat("stopped at step ", step, ": ", sign,
                   "; lower the learning rate, or look for NaN and infinity in the data"));
}

}  // namespace

TrainingLoop::TrainingLoop(Job& job, Restarts& restarts, const proto::Plan& plan,
                           const TrainingData& data, const RunFlags& flags, WeightsOutput& weights,
                           std::optional<MetricsFile> metrics)
    : job_(job),
      restarts_(restarts),
      plan_(plan),
      data_(data),
      flags_(flags),
      weights_(weights),
      metrics_(std::move(metrics)) {
  if (job.steps() > 0) saved_step_ = job.steps();
}

bool TrainingLoop::EvaluatesAfter(int64_t step) const {
  return data_.held_out && (step == last_step_ || IsMultiple(step, flags_.eval_every));
}

bool TrainingLoop::SavesAfter(int64_t step) const {
  return step != last_step_ &&
         (step == autosave_step_ || IsMultiple(step, flags_.checkpoint_every));
}

// Slow storage stretches the period, so that saving takes at most a twentieth of the run.
bool TrainingLoop::IsAutosaveDue() const {
  return HasOutput() && !flags_.checkpoint_every && flags_.autosave_seconds > 0 &&
         since_save_.seconds() >= std::max(flags_.autosave_seconds, 20 * save_seconds_);
}

absl::Status TrainingLoop::Run(int64_t last_step) {
  last_step_ = last_step;
  while (true) {
    const absl::Status status = TakeSteps();
    tally_.FlushWarnings();
    const absl::Status cause = status.ok() ? stop_ : status;
    if (!absl::IsUnavailable(cause) || !restarts_.AreDue()) {
      if (!status.ok()) return restarts_.Explain(WithWhereabouts(status));
      break;
    }
    if (job_.failure().ok()) SaveOrWarn();
    RETURN_IF_ERROR(Restart(job_.failure().ok() ? cause : job_.failure()));
  }
  // Whoever ends a job often signals its workers too.
  if (IsInterrupted() && (stop_.ok() || (absl::IsUnavailable(stop_) && job_.failure().ok()))) {
    stop_ = absl::CancelledError("interrupted");
  }
  return stop_.ok() ? stop_ : restarts_.Explain(StopEarly(stop_));
}

absl::Status TrainingLoop::Restart(const absl::Status& cause) {
  DeferInterrupts(false);
  const absl::Status recovered = restarts_.Recover(cause);
  if (!recovered.ok()) return WithWhereabouts(recovered);
  stop_ = absl::OkStatus();
  if (saved_step_ != job_.steps()) saved_path_.clear();
  saved_step_ = job_.steps() > 0 ? std::optional(job_.steps()) : std::nullopt;
  if (metrics_) metrics_->GoBackTo(job_.steps());
  return absl::OkStatus();
}

absl::Status TrainingLoop::TakeSteps() {
  DeferInterrupts(HasOutput());
  if (job_.steps() == last_step_ && data_.held_out) stop_ = Evaluate().status();
  Prefetcher prefetcher([this](int64_t step) { return data_.training.ReadBatch(step); },
                        job_.steps(), last_step_);
  Progress progress("step", job_.steps(), last_step_);
  int64_t submitted = job_.steps();
  if (tallied_step_ == 0) since_step_.Restart();
  // One step is sent ahead, but not past a step after which the job must be idle.
  const auto may_submit = [&] {
    if (submitted == last_step_ || IsInterrupted()) return false;
    stop_.Update(job_.CheckNoWorkerDrains());
    if (!stop_.ok()) return false;
    const int64_t open = submitted - job_.steps();
    return open == 0 || (open == 1 && job_.non_finite_steps() == 0 && !EvaluatesAfter(submitted) &&
                         !SavesAfter(submitted));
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
    ASSIGN_OR_RETURN(StepResult result, job_.Wait());
    result.seconds = since_step_.Restart();
    if (autosave_step_ < result.step && IsAutosaveDue()) autosave_step_ = submitted;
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
  if (!result.skipped) last_update_ = result;
  if (stop_.ok()) stop_ = CheckNotDiverged();
  if (SavesAfter(result.step) && stop_.ok() && job_.non_finite_steps() == 0) SaveOrWarn();
}

// Steps that are not finite may have bad rows, and no later step tests the last update. So at the
// end the weights must still manage the last batch that they did.
absl::Status TrainingLoop::CheckNotDiverged() {
  const int failures = job_.non_finite_steps();
  if (failures >= Job::kMaxNonFiniteSteps) {
    return Divergence(job_.steps(), absl::StrCat("the loss or the gradients were not finite in ",
                                                 failures, " steps in a row"));
  }
  if (job_.steps() < last_step_ || (failures == 0 && !HasOutput())) return absl::OkStatus();
  if (!last_update_) return tally_.CheckLearnt();
  ASSIGN_OR_RETURN(const NamedTensors batch, data_.training.ReadBatch(last_update_->step - 1));
  ASSIGN_OR_RETURN(const Evaluation now, job_.Evaluate(batch));
  const bool has_exploded = now.loss > kExplosion * (std::abs(last_update_->loss) + 1);
  if (std::isfinite(now.loss) && !(failures > 0 && has_exploded)) return absl::OkStatus();
  return Divergence(
      job_.steps(),
      absl::StrFormat(
          "training has diverged, since the update of step %d took its loss from %.5g to %.5g",
          last_update_->step, last_update_->loss, now.loss));
}

// A failure of the job itself is told by whatever uses it next.
void TrainingLoop::SaveOrWarn() {
  if (!HasOutput()) return;
  const Stopwatch saving;
  const absl::Status saved = HasCheckpoints() ? SaveCheckpoint() : weights_.SaveSpare(job_);
  save_seconds_ = saving.seconds();
  since_save_.Restart();
  if (saved.ok() || !job_.failure().ok()) return;
  PrintWarning(absl::StrCat(HasCheckpoints() ? "the checkpoint" : "the progress", " of step ",
                            job_.steps(), " was not saved: ", saved.message()));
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

// A run that has diverged gets no checkpoint, so that it resumes from its last good one.
absl::Status TrainingLoop::StopEarly(const absl::Status& cause) {
  if (absl::IsAborted(cause) || !job_.failure().ok()) return KeepWeights(cause);
  const absl::Status saved = SaveCheckpoint();
  if (saved.ok()) return KeepWeights(cause);
  return KeepWeights(
      WithLine(cause, absl::StrCat("step ", job_.steps(), " was not saved: ", saved.message())));
}

absl::Status TrainingLoop::KeepWeights(const absl::Status& cause) {
  if (!HasOutput() || !last_update_ || saved_step_ == job_.steps() || !job_.failure().ok()) {
    return WithWhereabouts(cause);
  }
  weights_.Release();
  const absl::Status saved = weights_.SaveSpare(job_);
  if (saved.ok()) return WithWhereabouts(cause);
  return WithWhereabouts(
      WithLine(cause, absl::StrCat("the weights were not saved: ", saved.message())));
}

absl::Status TrainingLoop::WithWhereabouts(const absl::Status& cause) const {
  absl::Status told = cause;
  if (saved_step_) {
    told = WithLine(told, absl::StrCat("step ", *saved_step_, " is saved in ",
                                       flags_.launch.checkpoints.folder, "; go on with --resume"));
  }
  return weights_.spare_step() ? WithLine(told, weights_.DescribeSpare()) : told;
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
