// 8-bit products with delayed scaling.
#pragma once

#include <cstdint>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// The steps whose amax a scale follows.
inline constexpr int64_t kAmaxHistory = 16;

// Takes a training step in bfloat16. Each product with a weight gets its own scales, for its input,
// its weight and its output's gradient, and shares the three 8-bit tensors with its gradients.
// A scale is named after the weight, as "w@input_scale", "w@weight_scale" or "w@gradient_scale",
// and its history "w@input_amax" and so on. A second product with the weight has "w#2@input_scale".
Module QuantizeProducts(const Module& step);

}  // namespace pipeshard
