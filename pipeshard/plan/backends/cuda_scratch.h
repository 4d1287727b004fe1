// How much working memory each kernel needs on a GPU.
#pragma once

#include <cstdint>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// The device rounds the scratch's address up to this, so it takes this much more.
inline constexpr int64_t kCudaScratchAlignment = 256;

// The kernel must have passed CheckKernel. Elementwise programs, tiles and collectives need none.
int64_t CudaScratchBytes(const proto::Kernel& kernel);

// The parts of CudaScratchBytes.
int64_t CudaProductScratchBytes(const proto::Kernel& kernel);
int64_t CudaAttentionScratchBytes(const proto::Kernel& kernel);  // And its gradient.
int64_t CudaWindowedScratchBytes(const proto::Kernel& kernel);   // Convolution and pooling.
int64_t CudaRowScratchBytes(const proto::Kernel& kernel);        // All others.

}  // namespace pipeshard
