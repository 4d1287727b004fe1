// Stream capture and graphs. A launch runs the nodes in an order that keeps only their edges, so a
// missing edge gives a wrong result.
#include <algorithm>
#include <list>
#include <random>

#include "tests/runtime/cuda/standin/state.h"

struct CUgraphNode_st {
  pipeshard::standin::Work work;
  std::vector<cudaGraphNode_t> dependencies;
  // For a switch.
  cudaGraphConditionalHandle choice = 0;
  std::vector<cudaGraph_t> branches = {};
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<cudaGraphNode_t> last;  // What the next captured work depends on.
  std::list<CUgraph_st> branches;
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
    if (next->branches.empty()) works.push_back(next->work);
    for (unsigned branch = 0; branch < next->branches.size(); ++branch) {
      for (Work& work : InUnkindOrder(*next->branches[branch])) {
        work.run = [run = std::move(work.run), choice = next->choice, branch] {
          if (run && *reinterpret_cast<unsigned*>(choice) == branch) run();
        };
        works.push_back(std::move(work));
      }
    }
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
                                     unsigned long long* /*id*/, cudaGraph_t* captured,
                                     const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** /*edges*/, size_t* count) {
  const Lock lock = LockRuntime();
  CUgraph_st* const graph = CaptureOf(handle);
  if (graph == nullptr) return Fail(cudaErrorInvalidValue);
  if (captured != nullptr) *captured = graph;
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

// A handle is the address of its value, which must outlast the graph.
cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* handle, cudaGraph_t graph,
                                             unsigned initial, unsigned flags) {
  static auto* const values = new std::deque<unsigned>;
  const Lock lock = LockRuntime();
  if (graph == nullptr || flags != 0) return Fail(cudaErrorInvalidValue);
  *handle = reinterpret_cast<uintptr_t>(&values->emplace_back(initial));
  return cudaSuccess;
}

cudaError_t cudaGraphAddNode(cudaGraphNode_t* made, cudaGraph_t graph, const cudaGraphNode_t* after,
                             const cudaGraphEdgeData* /*edges*/, size_t count,
                             cudaGraphNodeParams* parameters) {
  cudaConditionalNodeParams& conditional = parameters->conditional;
  if (parameters->type != cudaGraphNodeTypeConditional ||
      conditional.type != cudaGraphCondTypeSwitch || conditional.size == 0) {
    return Fail(cudaErrorNotSupported);
  }
  *made =
      &graph->nodes.emplace_back(CUgraphNode_st{{}, {after, after + count}, conditional.handle});
  while ((*made)->branches.size() < conditional.size)
    (*made)->branches.push_back(&graph->branches.emplace_back());
  conditional.phGraph_out = (*made)->branches.data();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t handle, cudaGraph_t graph,
                                          const cudaGraphNode_t* after,
                                          const cudaGraphEdgeData* /*edges*/, size_t count,
                                          cudaStreamCaptureMode mode) {
  const Lock lock = LockRuntime();
  Stream* const stream = FindStream(handle);
  if (stream == nullptr || stream->capture != nullptr || mode != cudaStreamCaptureModeRelaxed) {
    return Fail(cudaErrorInvalidValue);
  }
  stream->capture = graph;
  graph->last.assign(after, after + count);
  return cudaSuccess;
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
