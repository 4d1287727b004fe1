#include "pipeshard/launcher/cli/training_run.h"

#include <optional>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/cli/launch.h"
#include "pipeshard/launcher/cli/training_loop.h"
#include "pipeshard/launcher/model_state.h"
#include "pipeshard/plan/plan_access.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard::cli {
namespace {

absl::Status CheckOutputs(const proto::Plan& plan, const NamedPath& source, const RunFlags& flags) {
  const std::string& moved = flags.launch.model_path;
  std::vector<NamedPath> inputs = {source, {"the plan's model", plan.model_path()}};
  for (const std::string& path : flags.data) inputs.push_back({"the data", path});
  for (const std::string& path : flags.eval_data) inputs.push_back({"the held-out data", path});
  RETURN_IF_ERROR(CheckOutputsAreDistinct(
      {{"--save", flags.save},
       {"--metrics", flags.metrics},
       {"--trace", flags.launch.trace_file},
       {"--checkpoint", flags.launch.checkpoints.folder}},
      std::move(inputs), ModelFiles(plan, moved.empty() ? plan.model_path() : moved)));
  return flags.metrics.empty() ? absl::OkStatus() : MetricsFile::CheckWritable(flags.metrics);
}

absl::StatusOr<TrainingData> MatchData(const proto::Plan& plan, std::vector<DataFile> files,
                                       const RunFlags& flags) {
  std::optional<uint32_t> shuffle_seed;
  if (flags.shuffle) shuffle_seed = flags.launch.seed;
  ASSIGN_OR_RETURN(Dataset training, Dataset::Create(std::move(files), plan, shuffle_seed));
  RETURN_IF_ERROR(training.CheckFirstRows(flags.steps.value_or(training.batches())));
  if (flags.eval_data.empty()) return TrainingData{std::move(training), std::nullopt};
  ASSIGN_OR_RETURN(std::vector<DataFile> other_files, OpenData(flags.eval_data));
  ASSIGN_OR_RETURN(Dataset held_out, Dataset::Create(std::move(other_files), plan));
  RETURN_IF_ERROR(held_out.CheckFirstRows(flags.eval_batches.value_or(held_out.batches())));
  return TrainingData{std::move(training), std::move(held_out)};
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

absl::StatusOr<Job> LaunchFor(const Plan& plan, const Dataset& dataset, int64_t steps,
                              const RunFlags& flags) {
  LaunchOptions options = flags.launch;
  options.keeps_failed_launch = flags.max_restarts > 0;
  options.rate_schedule.total_steps = steps;
  if (!options.checkpoints.folder.empty()) {
    ASSIGN_OR_RETURN(options.checkpoints.identity, dataset.Identity());
  }
  return LaunchAndAnnounce(plan, std::move(options));
}

absl::Status CheckNotPast(const Job& job, int64_t steps) {
  if (job.steps() <= steps) return absl::OkStatus();
  return InvalidArgument("the checkpoint is of step ", job.steps(), ", past the last step, ", steps,
                         "; --steps counts from the start of training");
}

// Each is tried even if one before it fails. Their places were fine at the start, so such a failure
// is one of the run, and not bad input. It is kUnavailable only if the job is to restart.
absl::Status SaveResults(Job& job, TrainingLoop& loop, const Restarts& restarts,
                         std::optional<SafetensorsWriter>& reservation, const RunFlags& flags) {
  absl::Status status = loop.SaveCheckpoint();
  std::string outcome = loop.Outcome();
  const auto record = [&](const absl::Status& saved, const char* phrase, const std::string& path) {
    if (saved.ok()) absl::StrAppend(&outcome, phrase, path, "\n");
    if (!saved.ok() && !status.ok() && saved != status) PrintWarning(saved.message());
    status.Update(saved);
  };
  reservation.reset();
  if (!flags.save.empty()) record(job.SaveWeights(flags.save), "Saved the weights to ", flags.save);
  const std::string& trace = flags.launch.trace_file;
  if (!trace.empty()) record(job.SaveTrace(), "Wrote the trace to ", trace);
  if (!job.failure().ok() && restarts.AreDue()) return job.failure();
  PrintOutcome(outcome);
  return status.ok() ? status : absl::DataLossError(status.message());
}

void WarnOfPlainLamb(const proto::Plan& plan, const LaunchOptions& options) {
  const auto setting = std::ranges::find(plan.inputs(), kWeightDecaySetting, &proto::Input::name);
  const double planned = setting == plan.inputs().end() ? 0 : setting->default_setting();
  if (plan.optimizer() != "lamb" || options.weight_decay.value_or(planned) > 0) return;
  PrintWarning(
      "lamb scales only the updates of weights that decay, so without --weight-decay it is adamw");
}

}  // namespace

absl::Status RunTraining(const Plan& plan, const NamedPath& source, std::vector<DataFile> files,
                         const RunFlags& flags, const Recompiler& recompile) {
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckOutputs(message, source, flags));
  ASSIGN_OR_RETURN(const TrainingData data, MatchData(message, std::move(files), flags));
  const int64_t steps = flags.steps.value_or(data.training.batches());

  // Never committed: it proves that there is room for the weights, and holds it until they come.
  std::optional<SafetensorsWriter> reservation;
  if (!flags.save.empty()) {
    ASSIGN_OR_RETURN(reservation, SafetensorsWriter::Create(flags.save, SavedTypes(message)));
  }
  ASSIGN_OR_RETURN(Job job, LaunchFor(plan, data.training, steps, flags));
  Restarts restarts(job, flags.max_restarts, recompile);
  if (!job.failure().ok()) RETURN_IF_ERROR(restarts.Recover(job.failure()));
  RETURN_IF_ERROR(CheckNotPast(job, steps));
  RETURN_IF_ERROR(WarnOfUnshiftedLabels(message, data.training));
  WarnOfPlainLamb(message, flags.launch);

  std::optional<MetricsFile> metrics;
  if (!flags.metrics.empty()) {
    ASSIGN_OR_RETURN(metrics, MetricsFile::Open(flags.metrics, message, job.steps()));
  }
  TrainingLoop loop(job, restarts, message, data, flags, std::move(metrics));
  while (true) {
    RETURN_IF_ERROR(loop.Run(steps));
    const absl::Status saved = SaveResults(job, loop, restarts, reservation, flags);
    if (!absl::IsUnavailable(saved)) return saved;
    RETURN_IF_ERROR(loop.Restart(saved));
  }
}

}  // namespace pipeshard::cli
