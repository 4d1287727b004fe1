// Stream capture and graphs. A launch runs the nodes in an order that keeps only their edges, so a
// missing edge gives a wrong result.
#include <algorithm>
#include <random>

#include "tests/runtime/cuda/standin/state.h"

struct CUgraphNode_st {
  pipeshard::standin::Work work;
  std::vector<cudaGraphNode_t> dependencies;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<cudaGraphNode_t> last;  // What the next captured work depends on.
};

struct CUgraphExec_st {
  std::vector<pipeshard::standin::Work> works;
};

namespace pipeshard::standin {
namespace {

// Of the nodes that are ready, it mostly takes the one that was captured last.
std::vector<Work> InUnkindOrder(CUgraph_st& graph) {
  std::minstd_rand random(Seed());
  std::set<cudaGraphNode_t> done;
  const auto is_done = [&](cudaGraphNode_t node) { return done.contains(node); };
  std::vector<Work> works;
  while (done.size() < graph.nodes.size()) {
    std::vector<cudaGraphNode_t> ready;
    for (CUgraphNode_st& node : graph.nodes) {
      if (!is_done(&node) && std::ranges::all_of(node.dependencies, is_done))
        ready.push_back(&node);
    }
    cudaGraphNode_t next = random() % 4 == 0 ? ready[random() % ready.size()] : ready.back();
    done.insert(next);
    works.push_back(next->work);
  }
  return works;
}

CUgraph_st* CaptureOf(cudaStream_t handle) {
  const Stream* const stream = FindStream(handle);
  return stream == nullptr ? nullptr : stream->capture;
}

}  // namespace

void Capture(Stream& stream, Work work) {
  CUgraph_st& graph = *stream.capture;
  graph.last = {&graph.nodes.emplace_back(CUgraphNode_st{std::move(work), graph.last})};
}

}  // namespace pipeshard::standin

using namespace pipeshard::standin;

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const Lock lock = LockRuntime();
  Stream* const stream = FindStream(handle);
  if (stream == nullptr || stream->capture != nullptr || mode != cudaStreamCaptureModeRelaxed) {
    return Fail(cudaErrorInvalidValue);
  }
  stream->capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t handle, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData* edges, size_t count,
                                                unsigned flags) {
  const Lock lock = LockRuntime();
  CUgraph_st* const graph = CaptureOf(handle);
  if (graph == nullptr || edges != nullptr || flags != cudaStreamSetCaptureDependencies ||
      std::set(nodes, nodes + count).size() != count) {
    return Fail(cudaErrorInvalidValue);
  }
  graph->last.assign(nodes, nodes + count);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** /*edges*/, size_t* count) {
  const Lock lock = LockRuntime();
  const CUgraph_st* const graph = CaptureOf(handle);
  if (graph == nullptr) return Fail(cudaErrorInvalidValue);
  *status = cudaStreamCaptureStatusActive;
  *nodes = graph->last.data();
  *count = graph->last.size();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Lock lock = LockRuntime();
  if (CaptureOf(handle) == nullptr) return Fail(cudaErrorInvalidValue);
  *graph = std::exchange(handle->capture, nullptr);
  return cudaSuccess;
}

// Conditional nodes only choose among cuDNN's graphs, which the stand-in refuses.
cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle*, cudaGraph_t, unsigned,
                                             unsigned) {
  return Fail(cudaErrorNotSupported);
}

cudaError_t cudaGraphAddNode(cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*,
                             const cudaGraphEdgeData*, size_t, cudaGraphNodeParams*) {
  return Fail(cudaErrorNotSupported);
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t, cudaGraph_t, const cudaGraphNode_t*,
                                          const cudaGraphEdgeData*, size_t, cudaStreamCaptureMode) {
  return Fail(cudaErrorNotSupported);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  if (flags != 0) return Fail(cudaErrorInvalidValue);
  *executable = new CUgraphExec_st{InUnkindOrder(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t handle) {
  const Lock lock = LockRuntime();
  return SubmitOnCurrentDevice(handle, {.name = __func__});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  const Lock lock = LockRuntime();
  for (const Work& work : executable->works) {
    if (const cudaError_t error = SubmitOnCurrentDevice(handle, work)) return error;
  }
  return StickyError();
}
