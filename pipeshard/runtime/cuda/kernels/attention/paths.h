// The three ways to compute attention and its gradient on a GPU, the fastest first.
#pragma once

#include <string>

#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

// These two need bfloat16 tensors whose rows are dense and aligned to 16 bytes, no empty one, and
// for a gradient the statistics and no dbias. They give kUnimplemented for what else they refuse.
// The first takes no bias, and its gradient's sums depend on timing.
Prepared PrepareCudnnAttention(const proto::Kernel& kernel, KernelContext& context);
Prepared PrepareFlashAttention(const proto::Kernel& kernel);

// It takes any, but its scores pass through memory.
Prepared PrepareBlockedAttention(const proto::Kernel& kernel, KernelContext& context);

}  // namespace pipeshard::cuda
