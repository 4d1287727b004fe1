#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace pipeshard {

// The 8-bit floats of the Open Compute Project. E5M2 follows IEEE 754. E4M3 has no infinity, and
// only its last code is NaN.
template <int kFractionBits>
class Float8 {
 public:
  static constexpr bool kHasInfinity = kFractionBits == 2;
  static constexpr float kLargest = kHasInfinity ? 57344 : 448;
  static constexpr int kBias = (1 << (6 - kFractionBits)) - 1;
  static constexpr float kSmallestNormal = 1.0F / (1 << (kBias - 1));
  static constexpr uint32_t kOne = 1 << kFractionBits;  // In units of the last fraction bit.
  static constexpr uint32_t kSignBit = 0x80;
  static constexpr uint32_t kNan = 0x7f;

  Float8() = default;

  // Rounds to nearest, ties to even. What is too large, infinity too, becomes the largest value,
  // and NaN stays NaN.
  template <std::floating_point Real>
  explicit Float8(Real value) {
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    constexpr int kRealFractionBits = std::numeric_limits<Real>::digits - 1;
    constexpr int kDropped = kRealFractionBits - kFractionBits;
    constexpr Bits kBiasChange = std::numeric_limits<Real>::max_exponent - 1 - kBias;
    // Its last bit is worth our smallest value, so adding it rounds a subnormal.
    constexpr Real kRounder = Real{kSmallestNormal} * (Bits{1} << kDropped);

    const Real magnitude = std::min(std::abs(value), Real{kLargest});
    const auto wide = std::bit_cast<Bits>(magnitude);
    const Bits rounded = wide + ((Bits{1} << (kDropped - 1)) - 1) + (wide >> kDropped & 1);
    const Bits normal = (rounded >> kDropped) - (kBiasChange << kFractionBits);
    const Bits subnormal =
        std::bit_cast<Bits>(magnitude + kRounder) - std::bit_cast<Bits>(kRounder);
    const Bits code = magnitude < kSmallestNormal ? subnormal : normal;
    bits_ = static_cast<uint8_t>((std::isnan(value) ? kNan : code) |
                                 (std::signbit(value) ? kSignBit : 0));
  }

  explicit operator float() const {
    const uint32_t code = bits_ & (kSignBit - 1);
    constexpr uint32_t kBiasChange = 127 - kBias;
    float magnitude = std::bit_cast<float>((code << (23 - kFractionBits)) + (kBiasChange << 23));
    if (code < kOne) magnitude = static_cast<float>(code) * (kSmallestNormal / kOne);
    if (magnitude > kLargest) magnitude = kHasInfinity && code % kOne == 0 ? INFINITY : NAN;
    return (bits_ & kSignBit) != 0 ? -magnitude : magnitude;
  }

 private:
  uint8_t bits_ = 0;
};

using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

}  // namespace pipeshard
