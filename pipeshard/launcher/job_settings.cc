#include "pipeshard/launcher/job_settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

absl::Status CheckTimeout(double seconds) {
  constexpr double kMaxSeconds = 1e6;
  if (seconds > 0 && seconds <= kMaxSeconds) return absl::OkStatus();
  return InvalidArgument("the timeout must be more than 0 and at most 1000000 seconds, not ",
                         seconds);
}

absl::Status CheckSchedule(const RateSchedule& schedule) {
  if (schedule.warmup_steps < 0) {
    return InvalidArgument("the warm-up cannot have ", schedule.warmup_steps, " steps");
  }
  if (schedule.decay != RateSchedule::Decay::kConstant && schedule.total_steps < 1) {
    return InvalidArgument("a rate that decays needs the total number of steps");
  }
  return absl::OkStatus();
}

// The part of the full rate that the step after `done` others has.
double ShareOfRate(const RateSchedule& schedule, int64_t done) {
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  if (done < schedule.warmup_steps) return static_cast<double>(done) / warmup;
  if (schedule.decay == RateSchedule::Decay::kConstant) return 1;
  if (done >= schedule.total_steps) return 0;
  const double progress =
      (static_cast<double>(done) - warmup) / (static_cast<double>(schedule.total_steps) - warmup);
  if (schedule.decay == RateSchedule::Decay::kLinear) return 1 - progress;
  return (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace

absl::StatusOr<JobSettings> JobSettings::Create(const proto::Plan& plan,
                                                const LaunchOptions& options) {
  RETURN_IF_ERROR(CheckTimeout(options.timeout_seconds));
  RETURN_IF_ERROR(CheckSchedule(options.rate_schedule));
  Settings given = {{kSeedSetting, options.seed}};
  for (const auto& [name, value] : {std::pair(kLearningRateSetting, options.lr),
                                    std::pair(kWeightDecaySetting, options.weight_decay),
                                    std::pair(kClipNormSetting, options.clip_norm)}) {
    if (!value) continue;
    if (!(*value >= 0 && *value <= std::numeric_limits<float>::max())) {
      return InvalidArgument(name + 1, " must be finite and at least 0, not ", *value);
    }
    given[name] = *value;
  }
  return JobSettings(plan, CompleteSettings(plan, std::move(given)), options.rate_schedule);
}

double JobSettings::RateOf(int64_t step) const {
  const auto rate = settings_.find(kLearningRateSetting);
  return rate == settings_.end() ? 0 : rate->second * ShareOfRate(schedule_, step - 1);
}

InputValues JobSettings::ForStep(int64_t step) const {
  Settings settings = settings_;
  settings[kLearningRateSetting] = RateOf(step);
  settings[kStepSetting] = static_cast<double>(step);
  settings[kTrainingSetting] = 1;
  return SettingValues(*plan_, settings);
}

InputValues JobSettings::WithoutTraining(int64_t steps) const {
  Settings settings = settings_;
  settings[kStepSetting] = static_cast<double>(steps);
  settings[kTrainingSetting] = 0;
  return SettingValues(*plan_, settings);
}

}  // namespace pipeshard
