#pragma once

#include "pipeshard/base/numeric.h"

namespace pipeshard {

// From 0 up to, and without, 1. Like RandomNormalAt, it depends only on its arguments.
constexpr float RandomUniformAt(int64_t key, int64_t index) {
  const uint64_t bits = MixBits(MixBits(static_cast<uint64_t>(key)) +
                                0x9e3779b97f4a7c15 * (static_cast<uint64_t>(index) + 1));
  return static_cast<float>(bits >> 40) * 0x1p-24F;
}

}  // namespace pipeshard
