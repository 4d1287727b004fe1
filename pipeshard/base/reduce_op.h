#pragma once

#include <cstdint>

namespace pipeshard {

// How a collective combines the ranks' values. Min and max propagate NaN, and integers wrap. The
// last three take the bits of integers. A sum of bools is their or.
enum class ReduceOp : uint8_t { kSum, kProduct, kMin, kMax, kAverage, kAnd, kOr, kXor };

}  // namespace pipeshard
