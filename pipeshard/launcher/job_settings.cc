#include "pipeshard/launcher/job_settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <tuple>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/optimizer_numbers.h"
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

absl::Status CheckAmount(const char* name, double value) {
  if (value >= 0 && value <= std::numeric_limits<float>::max()) return absl::OkStatus();
  return InvalidArgument(name, " must be finite and at least 0, not ", value);
}

// The value of the setting that stands for a number of an optimizer.
absl::StatusOr<double> SettingFor(absl::string_view setting, const char* name, double value) {
  RETURN_IF_ERROR(CheckAmount(name, value));
  const bool is_gap = setting == kBeta1GapSetting || setting == kBeta2GapSetting;
  if (is_gap || setting == kMomentumSetting) RETURN_IF_ERROR(CheckDecayRate(name, value));
  if (setting == kEpsilonSetting) RETURN_IF_ERROR(CheckEpsilon(value));
  return is_gap ? 1 - value : value;
}

}  // namespace

absl::StatusOr<JobSettings> JobSettings::Create(const LaunchOptions& options) {
  RETURN_IF_ERROR(CheckTimeout(options.timeout_seconds));
  RETURN_IF_ERROR(CheckSchedule(options.rate_schedule));
  RETURN_IF_ERROR(CheckAmount("max_restarts", options.max_restarts));
  if (options.checkpoints.every_steps.value_or(1) < 1 ||
      !(options.checkpoints.every_seconds >= 0)) {
    return InvalidArgument("the period of checkpoints must be positive");
  }
  Settings given = {{kSeedSetting, options.seed}};
  for (const auto& [name, value] : {std::pair(kLearningRateSetting, options.lr),
                                    std::pair(kWeightDecaySetting, options.weight_decay),
                                    std::pair(kClipNormSetting, options.clip_norm)}) {
    if (!value) continue;
    RETURN_IF_ERROR(CheckAmount(name + 1, *value));
    given[name] = *value;
  }
  return JobSettings(std::move(given), options);
}

absl::Status JobSettings::SetNumbers(const proto::Plan& plan, int group,
                                     const OptimizerNumbers& numbers) {
  const Settings known = CompleteSettings(plan, {});
  if (!known.contains(ForGroup(kLearningRateSetting, group))) {
    return InvalidArgument("the plan has no group ", group, " of parameters");
  }
  Settings changed = numbers_;
  for (const auto& [setting, name, value] :
       {std::tuple(kLearningRateSetting, "lr", numbers.lr),
        std::tuple(kWeightDecaySetting, "weight_decay", numbers.weight_decay),
        std::tuple(kBeta1GapSetting, "beta1", numbers.beta1),
        std::tuple(kBeta2GapSetting, "beta2", numbers.beta2),
        std::tuple(kEpsilonSetting, "epsilon", numbers.epsilon),
        std::tuple(kMomentumSetting, "momentum", numbers.momentum)}) {
    if (!value) continue;
    if (!known.contains(ForGroup(setting, group))) {
      return InvalidArgument("group ", group, " of the plan has no ", name, " that can be set");
    }
    ASSIGN_OR_RETURN(changed[ForGroup(setting, group)], SettingFor(setting, name, *value));
  }
  numbers_ = std::move(changed);
  return absl::OkStatus();
}

void JobSettings::NoteFirstStep(int64_t steps, int64_t saved) {
  first_steps_.erase(first_steps_.begin(), first_steps_.lower_bound(saved));
  first_steps_[steps] = numbers_;
}

void JobSettings::Rewind(int64_t steps, Settings stored) {
  first_steps_.erase(first_steps_.upper_bound(steps), first_steps_.end());
  numbers_ = first_steps_.contains(steps) ? first_steps_[steps] : std::move(stored);
}

Settings JobSettings::Complete(const proto::Plan& plan) const {
  Settings settings = numbers_;
  settings.insert(given_.begin(), given_.end());
  return CompleteSettings(plan, std::move(settings));
}

double JobSettings::RateOf(const proto::Plan& plan, int64_t step) const {
  return Complete(plan)[kLearningRateSetting] * ShareOfRate(schedule_, step - 1);
}

InputValues JobSettings::ForStep(const proto::Plan& plan, const BatchOfStep& batch) const {
  Settings settings = Complete(plan);
  for (int group = 0; settings.contains(ForGroup(kLearningRateSetting, group)); ++group) {
    settings[ForGroup(kLearningRateSetting, group)] *= ShareOfRate(schedule_, batch.step - 1);
  }
  // So that dropout draws anew for each batch.
  constexpr uint32_t kSeedStride = 0x9E3779B9;
  settings[kSeedSetting] = static_cast<uint32_t>(settings[kSeedSetting]) +
                           kSeedStride * static_cast<uint32_t>(batch.index);
  settings[kStepSetting] = static_cast<double>(earlier_steps_ + batch.step);
  settings[kTrainingSetting] = 1;
  settings[kFollowsBatchSetting] = batch.index > 0 ? 1 : 0;
  settings[kBatchWeightSetting] = WeightOfBatch(plan);
  return SettingValues(plan, settings);
}

InputValues JobSettings::WithoutTraining(const proto::Plan& plan, int64_t steps) const {
  Settings settings = Complete(plan);
  settings[kStepSetting] = static_cast<double>(earlier_steps_ + steps);
  settings[kTrainingSetting] = 0;
  return SettingValues(plan, settings);
}

double WeightOfBatch(const proto::Plan& plan) {
  const auto labels = std::ranges::find(plan.inputs(), kLabelsInput, &proto::Input::name);
  const bool is_by_rows = plan.loss() == "model" || labels == plan.inputs().end();
  return static_cast<double>(is_by_rows ? plan.batch() : NumElements(labels->shape()));
}

}  // namespace pipeshard
