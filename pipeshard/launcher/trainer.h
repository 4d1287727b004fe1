#pragma once

#include "pipeshard/base/stopwatch.h"
#include "pipeshard/launcher/attempts.h"
#include "pipeshard/launcher/divergence.h"

namespace pipeshard {

// Refuses a last step that the job has gone beyond.
absl::Status CheckNotPast(const Job& job, int64_t last_step);

// One call of Job::Train. The arguments must outlive it.
class Trainer {
 public:
  Trainer(Job& job, const TrainingLoop& loop);

  absl::Status Run();

 private:
  absl::Status RunAttempt();
  void TakeSteps();
  bool MaySubmit(int64_t submitted);
  void EndStep(StepResult result, std::vector<NamedTensors> batches, int64_t submitted);
  absl::Status Restart(const absl::Status& cause);
  absl::Status Stop(const absl::Status& cause);

  bool ShouldStop() const { return loop_.should_stop && loop_.should_stop(); }
  bool HasFolder() const { return !checkpoints_.folder.empty(); }
  bool CanSave() const { return HasFolder() || loop_.save_progress; }
  bool SavesAfter(int64_t step) const;
  bool IsTimedSaveDue() const;
  absl::Status SaveUnlessRuined(bool may_go_on);
  void SaveOrWarn(bool may_go_on);

  Job& job_;
  const TrainingLoop& loop_;
  Attempts& attempts_;
  const CheckpointOptions& checkpoints_;
  DivergenceCheck divergence_;
  absl::Status stop_;          // Why no more steps start.
  bool has_finished_ = false;  // Whether the loop's last words have been said.
  Stopwatch since_step_;
  Stopwatch since_save_;
  double save_seconds_ = 0;      // What the last one took.
  int64_t extra_save_step_ = 0;  // For a save that the clock has asked for, or that was put off.
};

}  // namespace pipeshard
