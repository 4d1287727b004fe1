#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pipeshard/cli/common/command_flags.h"
#include "pipeshard/cli/common/progress.h"
#include "pipeshard/cli/train/metrics.h"
#include "pipeshard/cli/train/tally.h"
#include "pipeshard/cli/train/weights_output.h"
#include "pipeshard/launcher/data/dataset.h"

namespace pipeshard::cli {

struct TrainingData {
  Dataset training;
  std::optional<Dataset> held_out;
};

// Follows Job::Train: it shows and records the steps, evaluates, and writes the results. The
// arguments must outlive it.
class TrainingReport {
 public:
  TrainingReport(Job& job, const TrainingData& data, const RunFlags& flags, WeightsOutput& weights,
                 std::optional<MetricsFile> metrics);

  // An error says where the progress is.
  absl::Status Train();

 private:
  absl::Status Start();
  absl::Status EndStep(const StepResult& result);
  absl::StatusOr<std::optional<double>> Evaluate();
  absl::Status SaveResults();
  std::string Outcome() const;
  absl::Status KeepWeights(const absl::Status& cause);
  absl::Status WithWhereabouts(const absl::Status& cause) const;

  bool EvaluatesAfter(int64_t step) const;
  bool HasCheckpoints() const { return !flags_.launch.checkpoints.folder.empty(); }
  bool HasOutput() const { return HasCheckpoints() || !flags_.save.empty(); }

  Job& job_;
  const TrainingData& data_;
  const RunFlags& flags_;
  WeightsOutput& weights_;
  std::optional<MetricsFile> metrics_;
  const int64_t last_step_;
  std::optional<Progress> progress_;  // Of the latest attempt.
  Tally tally_;
  int64_t tallied_step_ = 0;  // A step that a restart repeats counts once.
  bool has_updated_ = false;
  bool has_reported_ = false;
  std::optional<double> held_out_loss_;
};

}  // namespace pipeshard::cli
