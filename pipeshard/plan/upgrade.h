// The one place that knows the formats of earlier releases. All other code sees today's.
#pragma once

#include <cstdint>

#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

inline constexpr uint64_t kPlanFormat = 5;
inline constexpr uint64_t kOldestPlanFormat = 3;

// `format` is from kOldestPlanFormat to kPlanFormat. The plan has not been verified yet.
void UpgradePlan(uint64_t format, proto::Plan& plan);

}  // namespace pipeshard
