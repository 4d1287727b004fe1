#include "pipeshard/cli/train/training_report.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "pipeshard/base/failure/error_lines.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/cli/train/evaluation.h"

namespace pipeshard::cli {

TrainingReport::TrainingReport(Job& job, const TrainingData& data, const RunFlags& flags,
                               WeightsOutput& weights, std::optional<MetricsFile> metrics)
    : job_(job),
      data_(data),
      flags_(flags),
      weights_(weights),
      metrics_(std::move(metrics)),
      last_step_(flags.steps.value_or(data.training.batches())) {}

absl::Status TrainingReport::Train() {
  TrainingLoop loop = {.last_step = last_step_};
  loop.read = [this](int64_t step) -> absl::StatusOr<std::vector<NamedTensors>> {
    std::vector<NamedTensors> batches(1);
    ASSIGN_OR_RETURN(batches[0], data_.training.ReadBatch(step - 1));
    return batches;
  };
  loop.on_start = [this] { return Start(); };
  loop.after_step = [this](const StepResult& result) { return EndStep(result); };
  loop.pauses_after = [this](int64_t step) { return EvaluatesAfter(step); };
  loop.should_stop = IsInterrupted;
  loop.before_restart = [this] {
    tally_.FlushWarnings();
    DeferInterrupts(false);
  };
  if (HasOutput()) loop.save_progress = [this] { return weights_.SaveSpare(job_); };
  loop.finish = [this] { return SaveResults(); };
  const absl::Status status = job_.Train(loop);
  tally_.FlushWarnings();
  return has_reported_ ? status : KeepWeights(status);
}

absl::Status TrainingReport::Start() {
  if (progress_ && metrics_) metrics_->GoBackTo(job_.steps());
  progress_.emplace("step", job_.steps(), last_step_);
  DeferInterrupts(HasOutput());
  return job_.steps() == last_step_ && data_.held_out ? Evaluate().status() : absl::OkStatus();
}

bool TrainingReport::EvaluatesAfter(int64_t step) const {
  return data_.held_out &&
         (step == last_step_ || (flags_.eval_every && step % *flags_.eval_every == 0));
}

absl::Status TrainingReport::EndStep(const StepResult& result) {
  if (result.step > tallied_step_) tally_.Add(result);
  tallied_step_ = std::max(tallied_step_, result.step);
  has_updated_ |= !result.skipped;
  progress_->Show(result.step, absl::StrFormat("loss %#.5g  ", result.loss));
  absl::StatusOr<std::optional<double>> loss = std::nullopt;
  if (EvaluatesAfter(result.step)) loss = Evaluate();
  if (metrics_) metrics_->Append(result, loss.value_or(std::nullopt));
  RETURN_IF_ERROR(loss.status());
  const bool ends_early =
      result.step == last_step_ && job_.non_finite_steps() < Job::kMaxNonFiniteSteps;
  return ends_early && !has_updated_ ? tally_.CheckLearnt() : absl::OkStatus();
}

absl::StatusOr<std::optional<double>> TrainingReport::Evaluate() {
  const int64_t all = data_.held_out->batches();
  ASSIGN_OR_RETURN(held_out_loss_, MeanLoss(job_, *data_.held_out,
                                            std::min(all, flags_.eval_batches.value_or(all))));
  if (held_out_loss_ && job_.steps() != last_step_) {
    PrintNote(absl::StrFormat("step %d  held-out loss %#.5g\n", job_.steps(), *held_out_loss_));
  }
  return held_out_loss_;
}

// Each is tried even if one before it fails. Their places were fine at the start, so such a failure
// is one of the run, and not bad input. It is kUnavailable only if the job is to restart.
absl::Status TrainingReport::SaveResults() {
  tally_.FlushWarnings();
  absl::Status status;
  if (HasCheckpoints() && !job_.IsSaved()) status = job_.SaveCheckpoint().status();
  std::string outcome = Outcome();
  const auto record = [&](const absl::Status& saved, const char* phrase, const std::string& path) {
    if (saved.ok()) absl::StrAppend(&outcome, phrase, path, "\n");
    if (!saved.ok() && !status.ok() && saved != status) PrintWarning(saved.message());
    status.Update(saved);
    return saved.ok();
  };
  weights_.Release();
  const bool has_weights = flags_.save.empty()
                               ? status.ok()
                               : record(job_.SaveWeights(flags_.save, flags_.saved_type),
                                        "Saved the weights to ", flags_.save);
  const std::string& trace = flags_.launch.trace_file;
  if (!trace.empty()) record(job_.SaveTrace(), "Wrote the trace to ", trace);
  if (!job_.failure().ok() && job_.MayRestart() && !IsInterrupted()) return job_.failure();
  has_reported_ = true;
  PrintOutcome(outcome);
  if (has_weights) weights_.DropSpare();
  if (status.ok()) return status;
  const absl::Status loss = absl::DataLossError(status.message());
  return has_weights ? loss : KeepWeights(loss);
}

// Unless the job's step has a checkpoint, its weights go to a spare file.
absl::Status TrainingReport::KeepWeights(const absl::Status& cause) {
  if (!HasOutput() || !has_updated_ || job_.IsSaved() || !job_.failure().ok()) {
    return WithWhereabouts(cause);
  }
  weights_.Release();
  const absl::Status saved = weights_.SaveSpare(job_);
  if (saved.ok()) return WithWhereabouts(cause);
  return WithWhereabouts(WithLine(cause, "the weights were not saved: ", saved.message()));
}

absl::Status TrainingReport::WithWhereabouts(const absl::Status& cause) const {
  absl::Status told = cause;
  if (job_.checkpoint()) {
    told = WithLine(told, "step ", job_.checkpoint()->step, " is saved in ",
                    flags_.launch.checkpoints.folder, "; go on with --resume");
  }
  return weights_.spare_step() ? WithLine(told, weights_.DescribeSpare()) : told;
}

std::string TrainingReport::Outcome() const {
  std::string text = tally_.ToString();
  if (held_out_loss_) absl::StrAppendFormat(&text, "Held-out loss %#.5g\n", *held_out_loss_);
  if (job_.IsSaved() && !job_.checkpoint()->path.empty()) {
    absl::StrAppend(&text, "Saved the checkpoint ", job_.checkpoint()->path, "\n");
  }
  return text;
}

}  // namespace pipeshard::cli
