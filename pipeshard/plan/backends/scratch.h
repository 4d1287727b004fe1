// This folder describes how this release's back ends run a kernel: their block sizes, working
// memory and choice of library. It is no part of the plan's format, and may change freely. The
// compiler asks it for a mesh's budget, and a back end asks again when it loads a plan.
#pragma once

#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/backends/cuda_scratch.h"

namespace pipeshard {

// With the room to align it. All of a GPU's kernels share one scratch, so those that use it are on
// stream 0. The kernel must have passed CheckKernel.
inline int64_t ScratchBytes(const proto::Kernel& kernel, bool on_gpu) {
  if (!on_gpu) return CpuScratchBytes(kernel);
  const int64_t bytes = CudaScratchBytes(kernel);
  return bytes == 0 ? 0 : bytes + kCudaScratchAlignment;
}

}  // namespace pipeshard
