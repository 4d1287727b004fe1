// Kernels as one CUDA graph, in which those that share no memory may run side by side.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "pipeshard/mesh/layout.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

// A set of a graph's kernels has a bit for each.
inline constexpr size_t kMostKernelsInGraph = 64;

// A kernel with its arguments, but for the stream.
struct BoundKernel {
  const CudaKernel* kernel = nullptr;
  KernelArguments arguments;
  // Device addresses. What it adds to, and its scratch, count as written.
  std::vector<Interval> reads;
  std::vector<Interval> writes;
};

// For each kernel, the fewest earlier ones that it must wait for.
std::vector<uint64_t> DependenciesOf(absl::Span<const BoundKernel> kernels);

class KernelGraph {
 public:
  // Nothing runs, but the GPU loads the code of every kernel, a library's too. At a first launch,
  // that could wait for an NCCL kernel, where no abort reaches it. The stream must be idle.
  static absl::StatusOr<KernelGraph> Capture(absl::Span<const BoundKernel> kernels,
                                             cudaStream_t stream);

  absl::Status Launch(cudaStream_t stream) const;

 private:
  explicit KernelGraph(cudaGraphExec_t graph) : graph_(graph, cudaGraphExecDestroy) {}

  std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)> graph_;
};

}  // namespace pipeshard::cuda
