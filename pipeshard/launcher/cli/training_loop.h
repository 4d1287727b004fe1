#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pipeshard/launcher/cli/commands.h"
#include "pipeshard/launcher/cli/metrics.h"
#include "pipeshard/launcher/cli/restarts.h"
#include "pipeshard/launcher/cli/tally.h"
#include "pipeshard/launcher/dataset.h"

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
               const RunFlags& flags, std::optional<MetricsFile> metrics);

  // From the job's step up to `last_step`, with the restarts that are due. If a signal, bad data
  // or a worker that drains stops it early, the open steps end and a checkpoint is saved before the
  // error is returned.
  absl::Status Run(int64_t last_step);
  // Recovers the job, and goes back to its step.
  absl::Status Restart(const absl::Status& cause);

  // Does nothing without a folder for them, or if the job's step has one already.
  absl::Status SaveCheckpoint();

  // Lines on the steps, the last evaluation and the last checkpoint.
  std::string Outcome() const;

 private:
  absl::Status TakeSteps();
  void EndStep(const StepResult& result);
  void SaveOrWarn();
  absl::StatusOr<std::optional<double>> Evaluate();
  absl::Status StopEarly(const absl::Status& cause);

  bool EvaluatesAfter(int64_t step) const;
  bool SavesAfter(int64_t step) const;
  bool HasCheckpoints() const { return !flags_.launch.checkpoints.folder.empty(); }

  Job& job_;
  Restarts& restarts_;
  const proto::Plan& plan_;
  const TrainingData& data_;
  const RunFlags& flags_;
  std::optional<MetricsFile> metrics_;
  Tally tally_;
  int64_t last_step_ = 0;
  int64_t tallied_step_ = 0;  // A step that a restart repeats counts once.
  absl::Status stop_;         // Why no more steps start, although the job is sound.
  std::optional<double> held_out_loss_;
  std::optional<int64_t> saved_step_;
  std::string saved_path_;
};

}  // namespace pipeshard::cli
