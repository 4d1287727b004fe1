#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pipeshard/cli/commands.h"
#include "pipeshard/cli/train/metrics.h"
#include "pipeshard/cli/train/restarts.h"
#include "pipeshard/cli/train/tally.h"
#include "pipeshard/cli/train/weights_output.h"
#include "pipeshard/launcher/data/dataset.h"

namespace pipeshard::cli {

struct TrainingData {
  Dataset training;
  std::optional<Dataset> held_out;
};

// Takes a job's steps, with the evaluations and checkpoints between them. The arguments must
// outlive it.
class TrainingLoop {
 public:
  TrainingLoop(Job& job, Restarts& restarts, const proto::Plan& plan, const TrainingData& data,
               const RunFlags& flags, WeightsOutput& weights, std::optional<MetricsFile> metrics);

  // From the job's step up to `last_step`, with the restarts that are due. If a signal, bad data,
  // divergence or a worker that drains stops it, the open steps end and the progress is saved. The
  // error says where.
  absl::Status Run(int64_t last_step);
  // Recovers the job, and goes back to its step.
  absl::Status Restart(const absl::Status& cause);

  // Does nothing without a folder for them, or if the job's step has one already.
  absl::Status SaveCheckpoint();

  // Unless the job's step has a checkpoint, saves its weights in a spare file. Returns `cause`, and
  // where the progress is.
  absl::Status KeepWeights(const absl::Status& cause);

  // Lines on the steps, the last evaluation and the last checkpoint.
  std::string Outcome() const;

 private:
  absl::Status TakeSteps();
  void EndStep(const StepResult& result);
  void SaveOrWarn();
  bool IsAutosaveDue() const;
  absl::StatusOr<std::optional<double>> Evaluate();
  absl::Status CheckNotDiverged();
  absl::Status StopEarly(const absl::Status& cause);
  absl::Status WithWhereabouts(const absl::Status& cause) const;

  bool EvaluatesAfter(int64_t step) const;
  bool SavesAfter(int64_t step) const;
  bool HasCheckpoints() const { return !flags_.launch.checkpoints.folder.empty(); }
  bool HasOutput() const { return HasCheckpoints() || !flags_.save.empty(); }

  Job& job_;
  Restarts& restarts_;
  const proto::Plan& plan_;
  const TrainingData& data_;
  const RunFlags& flags_;
  WeightsOutput& weights_;
  std::optional<MetricsFile> metrics_;
  Tally tally_;
  int64_t last_step_ = 0;
  int64_t tallied_step_ = 0;  // A step that a restart repeats counts once.
  absl::Status stop_;         // Why no more steps start, although the job is sound.
  std::optional<double> held_out_loss_;
  std::optional<int64_t> saved_step_;
  std::string saved_path_;
  std::optional<StepResult> last_update_;  // The latest step of this run that was not skipped.
  Stopwatch since_step_;
  Stopwatch since_save_;
  double save_seconds_ = 0;  // What the last one took.
  int64_t autosave_step_ = 0;
};

}  // namespace pipeshard::cli
