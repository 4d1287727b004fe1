// Random values that depend only on their arguments, so that every layout draws the same ones.
#pragma once

#include <numbers>

#include "pipeshard/base/numeric.h"

namespace pipeshard {

constexpr uint64_t RandomBitsAt(int64_t key, int64_t index) {
  return MixBits(MixBits(static_cast<uint64_t>(key)) +
                 0x9e3779b97f4a7c15 * (static_cast<uint64_t>(index) + 1));
}

// From 0 up to, and without, 1.
constexpr float RandomUniformAt(int64_t key, int64_t index) {
  return static_cast<float>(static_cast<int32_t>(RandomBitsAt(key, index) >> 40)) * 0x1p-24F;
}

inline float RandomNormalAt(int64_t key, int64_t index) {
  const uint64_t bits = RandomBitsAt(key, index);
  const float radius = (static_cast<float>(bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xffffff) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

}  // namespace pipeshard
