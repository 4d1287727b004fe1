#include "pipeshard/runtime/cuda/graph.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "pipeshard/base/check.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"

namespace pipeshard::cuda {
namespace {

using GraphNodes = std::vector<cudaGraphNode_t>;

bool ShareBytes(absl::Span<const Interval> some, absl::Span<const Interval> others) {
  return std::ranges::any_of(some, [&](Interval a) {
    return std::ranges::any_of(
        others, [a](Interval b) { return std::max(a.begin, b.begin) < std::min(a.end, b.end); });
  });
}

bool Conflict(const BoundKernel& a, const BoundKernel& b) {
  return ShareBytes(a.writes, b.reads) || ShareBytes(a.writes, b.writes) ||
         ShareBytes(a.reads, b.writes);
}

// Captures a kernel's launches behind those nodes, and gives the nodes that end it.
absl::StatusOr<GraphNodes> CaptureAfter(GraphNodes before, const BoundKernel& bound,
                                        cudaStream_t stream) {
  std::ranges::sort(before);
  before.erase(std::unique(before.begin(), before.end()), before.end());
  CUDA_TRY(cudaStreamUpdateCaptureDependencies, stream, before.data(), /*dependencyData=*/nullptr,
           before.size(), cudaStreamSetCaptureDependencies);
  KernelArguments arguments = bound.arguments;
  arguments.stream = stream;
  RETURN_IF_ERROR(bound.kernel->Launch(arguments));
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* edges = nullptr;  // Unless asked for, any but plain ones are an error.
  size_t count = 0;
  CUDA_TRY(cudaStreamGetCaptureInfo, stream, &status, /*id_out=*/nullptr, /*graph_out=*/nullptr,
           &last, &edges, &count);
  return GraphNodes(last, last + count);
}

absl::Status CaptureAll(absl::Span<const BoundKernel> kernels, cudaStream_t stream) {
  const std::vector<uint64_t> dependencies = DependenciesOf(kernels);
  std::vector<GraphNodes> ends(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) {
    GraphNodes before;
    for (size_t j = 0; j < i; ++j) {
      if ((dependencies[i] >> j & 1) != 0)
        before.insert(before.end(), ends[j].begin(), ends[j].end());
    }
    ASSIGN_OR_RETURN(ends[i], CaptureAfter(std::move(before), kernels[i], stream));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<uint64_t> DependenciesOf(absl::Span<const BoundKernel> kernels) {
  PIPESHARD_CHECK(kernels.size() <= kMostKernelsInGraph);
  const bool branches = UsesFastPath("branches");
  std::vector<uint64_t> direct(kernels.size());
  std::vector<uint64_t> ancestors(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) {
    for (size_t j = i; j-- > 0;) {
      const uint64_t bit = uint64_t{1} << j;
      if ((ancestors[i] & bit) != 0 || (branches && !Conflict(kernels[i], kernels[j]))) continue;
      direct[i] |= bit;
      ancestors[i] |= bit | ancestors[j];
    }
  }
  return direct;
}

absl::StatusOr<KernelGraph> KernelGraph::Capture(absl::Span<const BoundKernel> kernels,
                                                 cudaStream_t stream) {
  // The other modes would forbid the allocations of other devices' threads, or of a library.
  CUDA_TRY(cudaStreamBeginCapture, stream, cudaStreamCaptureModeRelaxed);
  absl::Status captured = CaptureAll(kernels, stream);
  cudaGraph_t description = nullptr;
  captured.Update(Check(cudaStreamEndCapture(stream, &description), "cudaStreamEndCapture"));
  const absl::Cleanup destroy = [&] {
    if (description != nullptr) cudaGraphDestroy(description);
  };
  RETURN_IF_ERROR(captured);
  cudaGraphExec_t executable = nullptr;
  CUDA_TRY(cudaGraphInstantiate, &executable, description, /*flags=*/0);
  KernelGraph graph(executable);
  // Its first launch would otherwise take memory on the GPU.
  CUDA_TRY(cudaGraphUpload, executable, stream);
  CUDA_TRY(cudaStreamSynchronize, stream);
  return graph;
}

absl::Status KernelGraph::Launch(cudaStream_t stream) const {
  CUDA_TRY(cudaGraphLaunch, graph_.get(), stream);
  return absl::OkStatus();
}

}  // namespace pipeshard::cuda
