#include "pipeshard/cli/train/training_run.h"

#include <optional>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/launch.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/cli/common/weight_notes.h"
#include "pipeshard/cli/train/earlier_outputs.h"
#include "pipeshard/cli/train/evaluation.h"
#include "pipeshard/cli/train/training_report.h"
#include "pipeshard/launcher/checkpoint/settings.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/launcher/trainer.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cli {
namespace {

absl::Status CheckOutputs(const proto::Plan& plan, const std::string& plan_path,
                          const RunFlags& flags) {
  const std::string& moved = flags.launch.model_path;
  std::vector<NamedPath> inputs = flags.other_inputs;
  inputs.push_back({"the plan", plan_path});
  inputs.push_back({"the plan's model", plan.model_path()});
  inputs.push_back({"the file of --weights", flags.launch.weights_file});
  for (const std::string& path : flags.data) inputs.push_back({"the data", path});
  for (const std::string& path : flags.eval_data) inputs.push_back({"the held-out data", path});
  RETURN_IF_ERROR(CheckOutputsAreDistinct(
      {{"--save", flags.save, FileKind::kTensors},
       {"--metrics", flags.metrics},
       {"--trace", flags.launch.trace_file},
       {"--checkpoint", flags.launch.checkpoints.folder}},
      std::move(inputs), ModelFiles(plan, moved.empty() ? plan.model_path() : moved)));
  return flags.metrics.empty() ? absl::OkStatus() : MetricsFile::CheckWritable(flags.metrics);
}

// A model would only learn to copy.
absl::Status CheckLabelsAreShifted(const proto::Plan& plan, const Dataset& dataset,
                                   const char* role) {
  if (plan.loss() != "cross-entropy") return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::optional<std::string> input, dataset.FindInputEqualToLabels());
  if (!input) return absl::OkStatus();
  return InvalidArgument(
      "the labels of ", role, " equal '", *input, "', and cross-entropy does not shift them; ",
      "to predict the next token, use --loss next-token; to learn to copy, use --loss model");
}

absl::StatusOr<Dataset> OpenHeldOut(const proto::Plan& plan, const RunFlags& flags) {
  ASSIGN_OR_RETURN(std::vector<DataFile> files, OpenDataFiles(flags.eval_data));
  ASSIGN_OR_RETURN(Dataset held_out, Dataset::Create(std::move(files), plan));
  const int64_t batches = flags.eval_batches.value_or(held_out.batches());
  RETURN_IF_ERROR(held_out.CheckFirstRows(batches));
  RETURN_IF_ERROR(CheckLabelsAreShifted(plan, held_out, "the held-out data"));
  return held_out;
}

absl::StatusOr<TrainingData> MatchData(const proto::Plan& plan, std::vector<DataFile> files,
                                       const RunFlags& flags) {
  std::optional<uint32_t> shuffle_seed;
  if (flags.shuffle) shuffle_seed = flags.launch.seed;
  ASSIGN_OR_RETURN(Dataset training, Dataset::Create(std::move(files), plan, shuffle_seed));
  RETURN_IF_ERROR(training.CheckFirstRows(flags.steps.value_or(training.batches())));
  RETURN_IF_ERROR(CheckLabelsAreShifted(plan, training, "the data"));
  if (flags.eval_data.empty()) return TrainingData{std::move(training), std::nullopt};
  ASSIGN_OR_RETURN(Dataset held_out, OpenHeldOut(plan, flags));
  return TrainingData{std::move(training), std::move(held_out)};
}

absl::StatusOr<Job> LaunchFor(const Plan& plan, const Dataset& dataset, int64_t steps,
                              const RunFlags& flags) {
  LaunchOptions options = flags.launch;
  options.fails_when_not_finite = false;  // The weights may still be worth saving.
  options.rate_schedule.total_steps = steps;
  if (!options.checkpoints.folder.empty()) {
    ASSIGN_OR_RETURN(options.checkpoints.identity, dataset.Identity());
  }
  return LaunchAndAnnounce(plan, std::move(options));
}

void WarnOfPlainLamb(const proto::Plan& plan, const LaunchOptions& options) {
  const auto setting = std::ranges::find(plan.inputs(), kWeightDecaySetting, &proto::Input::name);
  const double planned = setting == plan.inputs().end() ? 0 : setting->default_setting();
  if (plan.optimizer() != "lamb" || options.weight_decay.value_or(planned) > 0) return;
  PrintWarning(
      "lamb scales only the updates of weights that decay, so without --weight-decay it is adamw");
}

void WarnOfRounding(const proto::Plan& plan, const RunFlags& flags) {
  const auto rounds = [&](bool has_given_weights) {
    return SavedTypes(plan, flags.saved_type, has_given_weights) !=
           SavedTypes(plan, SavedType::kFloat32, has_given_weights);
  };
  if (flags.save.empty() || !rounds(HasGivenWeights(flags.launch))) return;
  PrintWarning(absl::StrCat(
      "--save-dtype model rounds the ", rounds(/*has_given_weights=*/false) ? "trained" : "given",
      " weights to 16 bits, so the saved model will not give the losses that are printed"));
}

absl::Status Announce(const Job& job, const proto::Plan& plan, const RunFlags& flags) {
  PrintNote(DescribeTrainedWeights(plan));
  for (const std::string& note : flags.resume_notes) PrintNote(absl::StrCat("note: ", note, "\n"));
  WarnOfPlainLamb(plan, flags.launch);
  WarnOfRounding(plan, flags);
  if (job.steps() == 0) return WarnOfMissingWeights(plan, flags.launch.weights_file);
  if (!flags.launch.weights_file.empty())
    PrintNote("note: the checkpoint's weights replace those of --weights\n");
  return absl::OkStatus();
}

// The metrics and the trace are written even by a run that fails. A run that was to resume and
// starts afresh may have a mistyped folder, so it replaces nothing at all.
absl::Status SetOutputsAside(const Job& job, const RunFlags& flags, EarlierOutputs& earlier) {
  if (MetricsFile::WouldBeEmptied(flags.metrics, job.steps()))
    RETURN_IF_ERROR(earlier.SetAside(flags.metrics));
  RETURN_IF_ERROR(earlier.SetAside(flags.launch.trace_file));
  if (!flags.launch.checkpoints.resume || job.steps() > 0) return absl::OkStatus();
  RETURN_IF_ERROR(earlier.SetAside(flags.save));
  if (const std::string kept = earlier.Keep(); !kept.empty())
    PrintNote(absl::StrCat("note: ", kept, "\n"));
  return absl::OkStatus();
}

absl::Status TrainAndSave(Job& job, const proto::Plan& plan, const TrainingData& data,
                          WeightsOutput& weights, const RunFlags& flags) {
  std::optional<MetricsFile> metrics;
  if (!flags.metrics.empty()) {
    ASSIGN_OR_RETURN(metrics, MetricsFile::Open(flags.metrics, plan, job.steps()));
  }
  return TrainingReport(job, data, flags, weights, std::move(metrics)).Train();
}

}  // namespace

absl::Status RunTraining(const Plan& plan, const std::string& plan_path,
                         std::vector<DataFile> files, const RunFlags& flags) {
  const proto::Plan& message = PlanAccess::Message(plan);
  RETURN_IF_ERROR(CheckOutputs(message, plan_path, flags));
  ASSIGN_OR_RETURN(const TrainingData data, MatchData(message, std::move(files), flags));
  if (data.held_out) {
    RETURN_IF_ERROR(CheckCanEvaluate(plan, *data.held_out,
                                     flags.eval_batches.value_or(data.held_out->batches())));
  }
  const int64_t steps = flags.steps.value_or(data.training.batches());
  WeightsOutput weights(flags);
  RETURN_IF_ERROR(weights.Reserve(message));
  ASSIGN_OR_RETURN(Job job, LaunchFor(plan, data.training, steps, flags));
  RETURN_IF_ERROR(CheckNotPast(job, steps));
  RETURN_IF_ERROR(Announce(job, message, flags));

  EarlierOutputs earlier;
  absl::Status status = SetOutputsAside(job, flags, earlier);
  if (status.ok()) status = TrainAndSave(job, message, data, weights, flags);
  if (status.ok()) earlier.Drop();
  if (const std::string kept = earlier.Keep(); !kept.empty())
    PrintNote(absl::StrCat("note: ", kept, "\n"));
  return status;
}

}  // namespace pipeshard::cli
