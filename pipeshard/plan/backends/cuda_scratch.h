// How much working memory a plan reserves for each kernel on a GPU. Plans store the result, so a
// back end may come to need less than this, but never more.
#pragma once

#include <cstdint>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// The device rounds the scratch's address up to this, so a plan reserves this much more.
inline constexpr int64_t kCudaScratchAlignment = 256;

// The kernel must have passed CheckKernel. Elementwise programs, tiles and collectives need none.
int64_t CudaScratchBytes(const proto::Kernel& kernel);

// With the room to align it. All of a GPU's kernels share it, so those that use it are on stream 0.
int64_t ReservedCudaScratchBytes(const proto::Kernel& kernel);

// The parts of CudaScratchBytes.
int64_t CudaProductScratchBytes(const proto::Kernel& kernel);
int64_t CudaAttentionScratchBytes(const proto::Kernel& kernel);  // And its gradient.
int64_t CudaWindowedScratchBytes(const proto::Kernel& kernel);   // Convolution and pooling.
int64_t CudaRowScratchBytes(const proto::Kernel& kernel);        // All others.

}  // namespace pipeshard
