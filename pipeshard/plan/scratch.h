// How much working memory a plan reserves for each kernel on a CPU device. Plans store the result,
// so a back end may come to need less than this, but never more.
#pragma once

#include <cstdint>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Elementwise programs run over blocks of this many elements, with a register for each value.
inline constexpr int64_t kElementwiseBlock = 512;
// Attention takes this many queries at a time, and pads its rows to a multiple of it.
inline constexpr int64_t kAttentionBlock = 32;
// A matrix product may copy its second operand in panels of this size, which fit the second cache.
inline constexpr int64_t kMatMulPanelRows = 512;
inline constexpr int64_t kMatMulPanelColumns = 192;

// The kernel must have passed CheckKernel.
int64_t CpuScratchBytes(const proto::Kernel& kernel);

}  // namespace pipeshard
