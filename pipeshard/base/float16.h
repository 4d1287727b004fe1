#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace pipeshard {

// The nearest float16, ties to even, as a float32. What is too large becomes infinite.
inline float RoundToFloat16(float value) {
  const float size = std::abs(value);
  const auto wide = std::bit_cast<uint32_t>(size);
  auto rounded = std::bit_cast<float>((wide + 0xfff + (wide >> 13 & 1)) & ~uint32_t{0x1fff});
  if (size < 0x1p-14F) rounded = (size + 0.5F) - 0.5F;  // Subnormals are multiples of 2^-24.
  if (size >= 65520) rounded = INFINITY;
  return std::isnan(value) ? value : std::copysign(rounded, value);
}

}  // namespace pipeshard
