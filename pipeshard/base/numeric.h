// Scalar arithmetic that the compiler's reference and the back ends must agree on.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace pipeshard {

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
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

// A standard normal value that depends only on its arguments, so every layout draws the same one.
inline float RandomNormalAt(int64_t key, int64_t index) {
  const uint64_t bits = MixBits(MixBits(static_cast<uint64_t>(key)) +
                                0x9e3779b97f4a7c15 * static_cast<uint64_t>(index + 1));
  const float radius = (static_cast<float>(bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xffffff) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

}  // namespace pipeshard
