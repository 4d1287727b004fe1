#include "pipeshard/launcher/cli/training_run.h"

#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/cli/interrupt.h"
#include "pipeshard/launcher/cli/metrics.h"
#include "pipeshard/launcher/cli/outputs.h"
#include "pipeshard/launcher/cli/progress.h"
#include "pipeshard/launcher/model_state.h"
#include "pipeshard/plan/plan_access.h"

namespace pipeshard::cli {
namespace {

// What the steps of a run add up to.
class Tally {
 public:
  void Add(const StepResult& result) {
    ++steps_;
    seconds_ += result.seconds;
    if (!result.skipped) {
      if (!first_loss_) first_loss_ = result.loss;
      last_loss_ = result.loss;
      return;
    }
    const bool is_finite = std::isfinite(result.loss) && std::isfinite(result.grad_norm);
    int64_t& count = is_finite ? unlabelled_steps_ : non_finite_steps_;
    if (count++ > 0) return;
    PrintWarning(absl::StrCat("step ", result.step, " was skipped: ",
                              is_finite ? "every label is -100" : "its gradients are not finite"));
  }

  // A run may end before the job's own limit of non-finite steps, and still have learnt nothing.
  absl::Status CheckLearnt() const {
    if (first_loss_ || non_finite_steps_ == 0) return absl::OkStatus();
    return absl::AbortedError(
        "no step changed the weights, since the gradients were not finite; look for NaN and "
        "infinity in the data and the model");
  }

  std::string ToString() const {
    std::string text = absl::StrFormat("Trained %s in %.1f s", Plural(steps_, "step"), seconds_);
    const int64_t skipped = unlabelled_steps_ + non_finite_steps_;
    if (skipped > 0) absl::StrAppend(&text, " (", skipped, " skipped)");
    if (first_loss_)
      absl::StrAppendFormat(&text, ": loss %#.5g -> %#.5g", *first_loss_, last_loss_);
    return text + "\n";
  }

 private:
  int64_t steps_ = 0;
  int64_t unlabelled_steps_ = 0;
  int64_t non_finite_steps_ = 0;
  double seconds_ = 0;
  std::optional<double> first_loss_;
  double last_loss_ = 0;
};

absl::Status CheckOutputs(const proto::Plan& plan, const NamedPath& source, const RunFlags& flags) {
  const std::string& moved = flags.launch.model_path;
  const std::string& trace = flags.launch.trace_file;
  RETURN_IF_ERROR(CheckOutputsAreDistinct(
      {{"--save", flags.save}, {"--metrics", flags.metrics}, {"--trace", trace}},
      {{"the data", flags.data}, source, {"the plan's model", plan.model_path()}},
      ModelFiles(plan, moved.empty() ? plan.model_path() : moved)));
  return flags.metrics.empty() ? absl::OkStatus() : MetricsFile::CheckWritable(flags.metrics);
}

absl::Status WarnOfUnshiftedLabels(const proto::Plan& plan, const Dataset& dataset) {
  if (plan.loss() != "cross-entropy") return absl::OkStatus();
  ASSIGN_OR_RETURN(const NamedTensors batch, dataset.ReadBatch(0));
  if (const std::optional<std::string> input = FindInputEqualToLabels(batch)) {
    PrintWarning(absl::StrCat("the labels equal '", *input, "', and cross-entropy does not shift ",
                              "them; to predict the next token, use --loss next-token"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Job> LaunchOnThisProgram(const Plan& plan, LaunchOptions options) {
  options.worker_program = ResolvePath("/proc/self/exe");
  return Launch(plan, options);
}

absl::StatusOr<Tally> TakeSteps(Job& job, const Dataset& dataset, int64_t steps,
                                std::optional<MetricsFile>& metrics) {
  Tally tally;
  Progress progress(steps);
  int64_t submitted = 0;
  for (int64_t step = 0; step < steps; ++step) {
    for (; submitted < steps && submitted <= step + 1; ++submitted) {  // One step ahead.
      ASSIGN_OR_RETURN(const NamedTensors batch, dataset.ReadBatch(submitted));
      RETURN_IF_ERROR(job.Submit(batch));
    }
    ASSIGN_OR_RETURN(const StepResult result, job.Wait());
    if (metrics) metrics->Append(result);
    tally.Add(result);
    progress.Show(result);
  }
  RETURN_IF_ERROR(tally.CheckLearnt());
  return tally;
}

}  // namespace

absl::Status RunTraining(const Plan& plan, const NamedPath& source, DataFile data,
                         const RunFlags& flags) {
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckOutputs(message, source, flags));
  ASSIGN_OR_RETURN(const Dataset dataset, Dataset::Create(std::move(data), message));
  const int64_t steps = flags.steps.value_or(CeilDiv(dataset.rows(), message.batch()));
  RETURN_IF_ERROR(dataset.CheckValues(steps));

  LaunchOptions options = flags.launch;
  options.cancel = &CatchInterrupts();
  // Never committed: it proves that there is room for the weights, and holds it until they come.
  std::optional<SafetensorsWriter> reservation;
  if (!flags.save.empty()) {
    ASSIGN_OR_RETURN(reservation, SafetensorsWriter::Create(flags.save, SavedTypes(message)));
  }
  ASSIGN_OR_RETURN(Job job, LaunchOnThisProgram(plan, std::move(options)));
  PrintNote(plan.Summary());
  RETURN_IF_ERROR(WarnOfUnshiftedLabels(message, dataset));

  std::optional<MetricsFile> metrics;
  if (!flags.metrics.empty()) {
    ASSIGN_OR_RETURN(metrics, MetricsFile::Open(flags.metrics, message));
  }
  ASSIGN_OR_RETURN(const Tally tally, TakeSteps(job, dataset, steps, metrics));
  std::string outcome = tally.ToString();
  if (reservation) {
    reservation.reset();
    const absl::Status saved = job.SaveWeights(flags.save);
    // The place was fine at the start, so its loss is a failure of the run and not bad input.
    if (!saved.ok()) return absl::DataLossError(saved.message());
    absl::StrAppend(&outcome, "Saved the weights to ", flags.save, "\n");
  }
  const absl::Status traced = job.SaveTrace();
  if (traced.ok() && !flags.launch.trace_file.empty()) {
    absl::StrAppend(&outcome, "Wrote the trace to ", flags.launch.trace_file, "\n");
  }
  PrintOutcome(outcome);
  return traced.ok() ? traced : absl::DataLossError(traced.message());
}

}  // namespace pipeshard::cli
