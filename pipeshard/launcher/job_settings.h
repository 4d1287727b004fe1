// Checks a job's options, and gives the values of a plan's settings for each of its runs.
#pragma once

#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard {

// Which of a step's batches a run takes.
struct BatchOfStep {
  int64_t step = 1;  // From 1.
  int index = 0;
};

class JobSettings {
 public:
  static absl::StatusOr<JobSettings> Create(const LaunchOptions& options);

  // A refusal changes nothing.
  absl::Status SetNumbers(const proto::Plan& plan, int group, const OptimizerNumbers& numbers);
  // All that were set so, for a checkpoint.
  const Settings& numbers() const { return numbers_; }
  // For the first step from a checkpoint, or from the start, after `steps` others. Its numbers may
  // have been set since the checkpoint was written. No restart leads to before `saved` steps.
  void NoteFirstStep(int64_t steps, int64_t saved);
  // Goes back to the numbers that the step after `steps` had. `stored` are the checkpoint's.
  void Rewind(int64_t steps, Settings stored);

  double RateOf(const proto::Plan& plan, int64_t step) const;  // Of group 0.
  InputValues ForStep(const proto::Plan& plan, const BatchOfStep& batch) const;
  // For any other program, after that many steps.
  InputValues WithoutTraining(const proto::Plan& plan, int64_t steps) const;

 private:
  JobSettings(Settings given, const LaunchOptions& options)
      : given_(std::move(given)),
        schedule_(options.rate_schedule),
        earlier_steps_(options.earlier_steps) {}

  Settings Complete(const proto::Plan& plan) const;

  Settings given_;  // At the launch.
  RateSchedule schedule_;
  int64_t earlier_steps_;
  Settings numbers_;
  std::map<int64_t, Settings> first_steps_;
};

// What a batch of the plan counts for in a mean over batches, if its labels are not counted.
double WeightOfBatch(const proto::Plan& plan);

}  // namespace pipeshard
