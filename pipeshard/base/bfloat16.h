#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace pipeshard {

// The upper half of a float32.
class BFloat16 {
 public:
  BFloat16() = default;
  // Rounds to nearest, ties to even. NaN stays NaN.
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + kJustUnderHalf + (wide >> 16 & 1);
    bits_ = static_cast<uint16_t>((std::isnan(value) ? wide | kQuietBit : rounded) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

  // In a float32's bits.
  static constexpr uint32_t kJustUnderHalf = 0x7fff;
  static constexpr uint32_t kQuietBit = 0x400000;

 private:
  uint16_t bits_ = 0;
};

}  // namespace pipeshard
