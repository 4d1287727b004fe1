// Reductions over a block, in a fixed order. It is apart from elements.cuh since CUB compiles
// slowly.
#pragma once

#include <cub/warp/warp_reduce.cuh>

#include "pipeshard/runtime/cuda/kernels/launch.cuh"

namespace pipeshard::cuda {

inline constexpr int kWarpThreads = 32;

__device__ inline float MaxOrNan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || isnan(a) ? a : b;
#endif
}

// The block must be whole warps along x alone. All its threads call this, and all get the result.
// Calls may follow each other with no barrier between them.
template <typename Combine>
__device__ float BlockReduce(float value, Combine combine) {
  using WarpReduce = cub::WarpReduce<float>;
  constexpr int kMostWarps = 32;
  __shared__ WarpReduce::TempStorage storage[kMostWarps];
  __shared__ float of_warps[kMostWarps];
  const unsigned warp = threadIdx.x / kWarpThreads;
  value = WarpReduce(storage[warp]).Reduce(value, combine);
  if (blockDim.x == kWarpThreads) return __shfl_sync(0xffffffff, value, 0);
  if (threadIdx.x % kWarpThreads == 0) of_warps[warp] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned i = 1; i < blockDim.x / kWarpThreads; ++i) value = combine(value, of_warps[i]);
  __syncthreads();
  return value;
}

__device__ inline float BlockSum(float value) {
  return BlockReduce(value, [](float a, float b) { return a + b; });
}

// NaN if any value is.
__device__ inline float BlockMax(float value) {
  return BlockReduce(value, [](float a, float b) { return MaxOrNan(a, b); });
}

}  // namespace pipeshard::cuda
