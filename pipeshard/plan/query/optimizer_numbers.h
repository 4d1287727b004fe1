// The ranges of an optimizer's numbers, which hold when compiling and whenever a job sets them.
#pragma once

#include <cmath>

#include "pipeshard/base/status.h"

namespace pipeshard {

// For a beta or a momentum.
inline absl::Status CheckDecayRate(const char* name, double value) {
  if (value >= 0 && value < 1) return absl::OkStatus();
  return InvalidArgument(name, " is ", value, "; it must be at least 0 and less than 1");
}

inline absl::Status CheckEpsilon(double value) {
  if (value > 0 && std::isnormal(static_cast<float>(value))) return absl::OkStatus();
  return InvalidArgument("epsilon is ", value, "; it must be a positive float32");
}

}  // namespace pipeshard
