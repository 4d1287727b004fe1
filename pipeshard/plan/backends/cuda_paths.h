// Which of a GPU's kernels a description allows. The back end chooses by these rules, and the
// simulator and `explain` follow them. A library may still decline, which a launch then notes.
#pragma once

#include <cstdint>

#include "pipeshard/plan/kernels/attention_views.h"

namespace pipeshard {

// Of a head, in our own fused kernels and in cuDNN's on sm_90.
inline constexpr int64_t kMostFlashWidth = 128;
inline constexpr int64_t kMostCudnnWidth = 256;

// Whether all of its heads are bfloat16, and none is empty.
bool SuitsTensorCores(const AttentionViews& views);
// What keeps such attention from every fused kernel; null if there is nothing.
const char* ObstacleToFusing(const AttentionViews& views);
// Whether cuDNN is asked first. With a bias, it takes the batches in which that is only padding or
// packing.
bool SuitsCudnn(const AttentionViews& views);

enum class AttentionPath { kCudnn, kCudnnIfPadded, kFlash, kBlocked };
AttentionPath AttentionPathOf(const AttentionViews& views);

// The rules of cuBLASLt's 8-bit products that no copy of an operand can meet.
bool CanMultiplyBytes(const proto::Kernel& product);

// Whether a routed kernel multiplies bfloat16 in dense rows that are multiples of 16 bytes.
bool HasAlignedExperts(const proto::Kernel& routed);

// For a person. Null but for products, attention and convolutions.
const char* CudaPathName(const proto::Kernel& kernel);

}  // namespace pipeshard
