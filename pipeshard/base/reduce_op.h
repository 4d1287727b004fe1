#pragma once

#include <cstdint>

namespace pipeshard {

// How a collective combines the ranks' values. Min and max propagate NaN, and integers wrap.
enum class ReduceOp : uint8_t { kSum, kProduct, kMin, kMax, kAverage };

}  // namespace pipeshard
