// Checks a job's options, and gives the values of a plan's settings for each of its runs.
#pragma once

#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard {

class JobSettings {
 public:
  // `plan` must outlive the result.
  static absl::StatusOr<JobSettings> Create(const proto::Plan& plan, const LaunchOptions& options);

  // Steps count from 1.
  double RateOf(int64_t step) const;
  InputValues ForStep(int64_t step) const;
  // For any other program, after that many steps.
  InputValues WithoutTraining(int64_t steps) const;

 private:
  JobSettings(const proto::Plan& plan, Settings settings, RateSchedule schedule)
      : plan_(&plan), settings_(std::move(settings)), schedule_(schedule) {}

  const proto::Plan* plan_;
  Settings settings_;
  RateSchedule schedule_;
};

}  // namespace pipeshard
