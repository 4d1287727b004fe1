// The one way in which our own kernels are launched. The tests put another file in its place, to
// run the same kernels on the host.
#pragma once

#include <cuda_runtime.h>

namespace pipeshard::cuda {

// An empty grid launches nothing.
template <typename Parameters>
cudaError_t LaunchKernel(void (*kernel)(Parameters), dim3 grid, dim3 block, cudaStream_t stream,
                         Parameters parameters) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return cudaSuccess;
  void* arguments[] = {&parameters};
  return cudaLaunchKernel(kernel, grid, block, arguments, /*sharedMem=*/0, stream);
}

}  // namespace pipeshard::cuda
