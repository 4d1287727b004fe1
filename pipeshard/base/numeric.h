// Scalar arithmetic that the compiler's reference and the back ends must agree on.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

namespace pipeshard {

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The size of equal blocks that cover `total`, each a multiple of `grain`. So is `most`, their
// limit.
constexpr int64_t EvenBlock(int64_t total, int64_t most, int64_t grain = 1) {
  return RoundUp(CeilDiv(total, CeilDiv(total, most)), grain);
}

// Truncates toward zero and saturates. NaN gives 0.
inline int64_t SaturateToInt64(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<int64_t>::max();
  if (value <= -0x1p63) return std::numeric_limits<int64_t>::min();
  return static_cast<int64_t>(value);
}

// SplitMix64's finalizer (Steele, Lea and Flood, 2014).
constexpr uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace pipeshard
