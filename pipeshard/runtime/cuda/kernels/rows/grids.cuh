// The two ways in which these kernels share out their work, and how they report a fault.
#pragma once

#include "pipeshard/runtime/cuda/kernels/elements.cuh"
#include "pipeshard/runtime/cuda/kernels/fault.h"

namespace pipeshard::cuda {

inline constexpr int kMostRowThreads = 512;
inline constexpr int kItemThreads = 256;

inline unsigned AtMost(int64_t value, int64_t limit) {
  return static_cast<unsigned>(value < limit ? value : limit);
}

// Each block takes one row after another.
inline unsigned BlocksForRows(int64_t rows) { return AtMost(rows, 16384); }

// Whole warps, whose threads have about two packs each.
inline unsigned ThreadsForRow(int64_t width, bool are_aligned) {
  const int64_t of_a_warp = int64_t{64} * (are_aligned ? kWide : 1);
  return AtMost(32 * (width == 0 ? 1 : (width + of_a_warp - 1) / of_a_warp), kMostRowThreads);
}

// Each thread takes one item after another, with ForEachItem.
template <typename Parameters>
cudaError_t LaunchForItems(void (*kernel)(Parameters), int64_t items, cudaStream_t stream,
                           const Parameters& parameters) {
  const unsigned blocks = AtMost((items + kItemThreads - 1) / kItemThreads, 2048);
  return LaunchKernel(kernel, blocks, kItemThreads, stream, parameters);
}

template <typename Visit>
__device__ __forceinline__ void ForEachItem(int64_t items, const Visit& visit) {
  const int64_t threads = gridDim.x * kItemThreads;
  for (int64_t item = blockIdx.x * kItemThreads + threadIdx.x; item < items; item += threads) {
    visit(item);
  }
}

__device__ inline void Report(FaultReporter reporter, int64_t value) {
  if (atomicCAS(&reporter.fault->reporter, 0, reporter.number) == 0) reporter.fault->value = value;
}

}  // namespace pipeshard::cuda
