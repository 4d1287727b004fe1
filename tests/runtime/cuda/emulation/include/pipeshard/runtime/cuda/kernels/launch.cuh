// Takes the place of the back end's file, so that its kernels compile for the host.
#pragma once

#include <type_traits>

#include "tests/runtime/cuda/emulation/intrinsics.h"

namespace pipeshard::cuda {

template <typename Parameters>
cudaError_t LaunchKernel(void (*kernel)(Parameters), dim3 grid, dim3 block, cudaStream_t stream,
                         Parameters parameters) {
  static_assert(std::is_trivially_copyable_v<Parameters> && sizeof(Parameters) <= 4096);
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return cudaSuccess;
  return standin::EnqueueGrid(grid, block, stream, [kernel, parameters] { kernel(parameters); });
}

}  // namespace pipeshard::cuda
