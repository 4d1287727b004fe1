#include "pipeshard/launcher/trainer.h"

#include <algorithm>
#include <deque>

#include "pipeshard/base/failure/error_lines.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/data/prefetcher.h"
#include "pipeshard/launcher/running_job.h"

namespace pipeshard {

absl::Status CheckNotPast(const Job& job, int64_t last_step) {
  if (job.steps() <= last_step) return absl::OkStatus();
  return InvalidArgument("the job is at step ", job.steps(), ", past the last step, ", last_step,
                         "; steps count from the start of training, also in a run that resumes");
}

Trainer::Trainer(Job& job, const TrainingLoop& loop)
    : job_(job),
      loop_(loop),
      attempts_(job.running_->attempts()),
      checkpoints_(attempts_.options().checkpoints) {}

absl::Status Trainer::Run() {
  if (!loop_.read) return InvalidArgument("the loop has no function that reads batches");
  if (job_.failure().ok()) RETURN_IF_ERROR(job_.running_->CheckIdle());
  RETURN_IF_ERROR(CheckNotPast(job_, loop_.last_step));
  while (true) {
    absl::Status status = RunAttempt();
    if (absl::IsUnavailable(status) && job_.MayRestart() && !ShouldStop()) {
      RETURN_IF_ERROR(Restart(status));
    } else {
      return has_finished_ ? status : Stop(status);
    }
  }
}

absl::Status Trainer::RunAttempt() {
  has_finished_ = false;
  stop_ = job_.failure();
  if (stop_.ok() && loop_.on_start) stop_ = loop_.on_start();
  TakeSteps();
  RETURN_IF_ERROR(job_.failure());
  // Whoever ends a job often signals its workers too.
  if (ShouldStop() && (stop_.ok() || absl::IsUnavailable(stop_))) {
    return absl::CancelledError("interrupted");
  }
  RETURN_IF_ERROR(stop_);
  has_finished_ = true;
  if (loop_.finish) return loop_.finish();
  return HasFolder() && !job_.IsSaved() ? job_.SaveCheckpoint().status() : absl::OkStatus();
}

void Trainer::TakeSteps() {
  Prefetcher<std::vector<NamedTensors>> prefetcher(loop_.read, job_.steps() + 1,
                                                   loop_.last_step + 1);
  std::deque<std::vector<NamedTensors>> open;
  const auto submitted = [&] { return job_.steps() + std::ssize(open); };
  const auto submit = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(std::vector<NamedTensors> batches, prefetcher.Next());
    if (loop_.before_step) RETURN_IF_ERROR(loop_.before_step(submitted() + 1));
    const absl::Status status = job_.SubmitOver(batches);
    if (absl::IsInvalidArgument(status) && job_.failure().ok())
      return At(absl::StrCat("step ", submitted() + 1), status);
    RETURN_IF_ERROR(status);
    open.push_back(std::move(batches));
    return absl::OkStatus();
  };
  while (true) {
    while (MaySubmit(submitted())) stop_ = submit();
    if (open.empty()) return;
    const absl::StatusOr<StepResult> result = job_.Wait();
    if (!result.ok()) return stop_.Update(result.status());
    std::vector<NamedTensors> batches = std::move(open.front());
    open.pop_front();
    EndStep(*result, std::move(batches), submitted());
  }
}

// One step is sent ahead, but not past a step after which the job must be idle.
bool Trainer::MaySubmit(int64_t submitted) {
  if (submitted == loop_.last_step || ShouldStop()) return false;
  stop_.Update(job_.CheckNoWorkerDrains());
  if (!stop_.ok()) return false;
  const int64_t open = submitted - job_.steps();
  return open == 0 || (open == 1 && job_.non_finite_steps() == 0 && !SavesAfter(submitted) &&
                       !(loop_.pauses_after && loop_.pauses_after(submitted)));
}

// The caller hears of a step before its checkpoint is written, so that a resumed run misses none.
void Trainer::EndStep(StepResult result, std::vector<NamedTensors> batches, int64_t submitted) {
  result.seconds = since_step_.Restart();
  if (extra_save_step_ < result.step && IsTimedSaveDue()) extra_save_step_ = submitted;
  divergence_.Add(result, std::move(batches));
  if (attempts_.options().log) {
    for (const std::string& text : job_.TakeWarnings()) attempts_.Tell(Notice::kWarning, text);
  }
  if (loop_.after_step) stop_.Update(loop_.after_step(result));
  stop_.Update(DivergenceCheck::CheckFiniteSteps(job_));
  if (!stop_.ok()) return;
  if (result.step == loop_.last_step && (CanSave() || job_.non_finite_steps() > 0)) {
    stop_ = divergence_.CheckWeights(job_, /*is_strict=*/false);
  }
  if (!SavesAfter(result.step)) return;
  // Whether the rows or the weights were at fault shows only in a later step.
  if (job_.non_finite_steps() > 0) {
    extra_save_step_ = result.step + 1;
  } else {
    SaveOrWarn(/*may_go_on=*/true);
  }
}

bool Trainer::SavesAfter(int64_t step) const {
  const std::optional<int64_t>& period = checkpoints_.every_steps;
  return CanSave() && step != loop_.last_step &&
         (step == extra_save_step_ || (period && step % *period == 0));
}

// Slow storage stretches the period, so that saving takes at most a twentieth of the run.
bool Trainer::IsTimedSaveDue() const {
  return !checkpoints_.every_steps && checkpoints_.every_seconds > 0 &&
         since_save_.seconds() >= std::max(checkpoints_.every_seconds, 20 * save_seconds_);
}

absl::Status Trainer::SaveUnlessRuined(bool may_go_on) {
  if (!CanSave() || job_.IsSaved()) return absl::OkStatus();
  if (absl::IsAborted(divergence_.CheckWeights(job_, /*is_strict=*/true))) {
    return absl::AbortedError("its loss has exploded, so it must not replace what is saved");
  }
  if (!HasFolder()) return loop_.save_progress();
  return may_go_on ? job_.StartCheckpoint() : job_.SaveCheckpoint().status();
}

// A failure of the job itself is told by whatever uses it next.
void Trainer::SaveOrWarn(bool may_go_on) {
  const Stopwatch saving;
  const absl::Status saved = SaveUnlessRuined(may_go_on);
  save_seconds_ = saving.seconds();
  since_save_.Restart();
  if (saved.ok() || !job_.failure().ok()) return;
  attempts_.Tell(Notice::kWarning,
                 absl::StrCat(HasFolder() ? "the checkpoint" : "the progress", " of step ",
                              job_.steps(), " was not saved: ", saved.message()));
}

absl::Status Trainer::Restart(const absl::Status& cause) {
  if (job_.failure().ok()) SaveOrWarn(/*may_go_on=*/false);
  if (loop_.before_restart) loop_.before_restart();
  const std::string summary = job_.plan().Summary();
  RETURN_IF_ERROR(job_.Restart(job_.failure().ok() ? cause : job_.failure()));
  if (job_.plan().Summary() != summary) attempts_.Tell(Notice::kPlan, job_.plan().Summary());
  for (const std::string& note : job_.notes()) attempts_.Tell(Notice::kNote, note);
  attempts_.Tell(Notice::kNote,
                 job_.steps() > 0
                     ? absl::StrCat("going on from the checkpoint of step ", job_.steps())
                     : "going on from the start");
  return absl::OkStatus();
}

// A run that has diverged gets no checkpoint, so that it resumes from its last good one.
absl::Status Trainer::Stop(const absl::Status& cause) {
  const bool saves = HasFolder() && !absl::IsAborted(cause) && job_.failure().ok();
  const absl::Status saved = saves ? SaveUnlessRuined(/*may_go_on=*/false) : absl::OkStatus();
  absl::Status told = job_.CanRecover() ? attempts_.WithLimit(cause) : cause;
  if (saved.ok()) return told;
  return WithLine(told, "step ", job_.steps(), " was not saved: ", saved.message());
}

}  // namespace pipeshard
