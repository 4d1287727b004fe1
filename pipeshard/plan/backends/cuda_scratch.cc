#include "pipeshard/plan/backends/cuda_scratch.h"

#include "pipeshard/plan/kernels/window.h"

namespace pipeshard {

int64_t CudaScratchBytes(const proto::Kernel& kernel) {
  if (kernel.has_elementwise() || kernel.has_take_tile() || kernel.has_collective()) return 0;
  if (kernel.has_matmul()) return CudaProductScratchBytes(kernel);
  if (kernel.has_attention() || kernel.has_attention_gradient()) {
    return CudaAttentionScratchBytes(kernel);
  }
  return WindowOf(kernel) != nullptr ? CudaWindowedScratchBytes(kernel)
                                     : CudaRowScratchBytes(kernel);
}

}  // namespace pipeshard
