#include "pipeshard/runtime/cuda/task.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_epilogues.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {
namespace {

// Without graphs, a piece has few launches, since too many would fill the GPU's queue.
constexpr size_t kKernelsInPlainPiece = 4;

Interval AddressesOf(const std::byte* start, int64_t bytes) {
  const auto begin = reinterpret_cast<int64_t>(start);
  return {begin, begin + bytes};
}

// Hands out a task's scratch in a ring, so that its kernels seldom wait for each other's.
class ScratchRing {
 public:
  ScratchRing(KernelRun kernels, std::byte* scratch)
      : start_(scratch + -reinterpret_cast<uintptr_t>(scratch) % kCudaScratchAlignment) {
    for (const proto::Kernel* kernel : kernels) size_ = std::max(size_, CudaScratchBytes(*kernel));
  }

  std::byte* Take(int64_t bytes) {
    if (next_ + bytes > size_) next_ = 0;
    return start_ + std::exchange(next_, next_ + RoundUp(bytes, kCudaScratchAlignment));
  }

 private:
  std::byte* start_;
  int64_t size_ = 0;
  int64_t next_ = 0;
};

// Whether that kernel does the next one's work too.
bool TakesNext(KernelRun kernels, size_t i) {
  return i + 1 < kernels.size() && IsGeluEpilogue(*kernels[i], *kernels[i + 1]) &&
         UsesFastPath("gelu-epilogue");
}

BoundKernel Bind(KernelRun kernels, size_t i, const CudaKernel& prepared,
                 const KernelArguments& arguments) {
  const proto::Kernel& kernel = *kernels[i];
  BoundKernel bound = {&prepared, arguments};
  const auto add = [&](const proto::View& view, std::vector<Interval>& ranges) {
    const int64_t bytes = ByteRange(view).size();
    if (bytes > 0) ranges.push_back(AddressesOf(arguments.Start(view), bytes));
  };
  for (const proto::View& view : kernel.inputs()) add(view, bound.reads);
  for (const proto::View& view : kernel.outputs()) add(view, bound.writes);
  if (TakesNext(kernels, i)) add(kernels[i + 1]->outputs(0), bound.writes);
  bound.writes.push_back(AddressesOf(arguments.scratch, CudaScratchBytes(kernel)));
  return bound;
}

bool ChecksIndices(const proto::Kernel& kernel) {
  return kernel.has_gather() || kernel.has_scatter_add() || kernel.has_cross_entropy() ||
         kernel.has_cross_entropy_gradient() || IsRouted(kernel);
}

// Microbatches that take turns in the same buffers have equal keys for most of their graphs.
std::vector<int64_t> KeyOfGraph(KernelRun kernels, absl::Span<const BoundKernel> bound) {
  std::vector<int64_t> key;
  for (size_t i = 0; i < kernels.size(); ++i) {
    for (const Interval range : bound[i].reads) key.push_back(range.begin);
    for (const Interval range : bound[i].writes) key.push_back(range.begin);
    if (ChecksIndices(*kernels[i])) key.push_back(bound[i].arguments.fault.number);
    if (std::ranges::any_of(kernels[i]->elementwise().steps(),
                            &proto::Elementwise::Step::add_first_row)) {
      key.push_back(bound[i].arguments.first_row);
    }
  }
  return key;
}

TaskOperation::Piece PlainPiece(absl::Span<const BoundKernel> kernels,
                                const std::vector<std::byte*>& slots) {
  return [bound = std::vector(kernels.begin(), kernels.end()), slots](cudaStream_t stream) {
    for (const BoundKernel& each : bound) {
      KernelArguments arguments = each.arguments;
      arguments.slots = slots;
      arguments.stream = stream;
      RETURN_IF_ERROR(each.kernel->Launch(arguments));
    }
    return absl::OkStatus();
  };
}

}  // namespace

absl::StatusOr<CudaOperation::Step> TaskOperation::Advance(cudaStream_t stream) {
  if (next_ < pieces_.size()) RETURN_IF_ERROR(pieces_[next_++](stream));
  if (next_ < pieces_.size()) return Step::kMoved;
  next_ = 0;
  return Step::kIssued;
}

absl::Status TaskOperation::DescribeFault(const Fault& fault) const {
  const int index = fault.reporter - first_reporter_;
  if (index < 0 || index >= std::ssize(*kernels_)) return absl::OkStatus();
  return (*kernels_)[index]->DescribeFault(fault);
}

absl::StatusOr<std::unique_ptr<TaskOperation>> TaskCache::Prepare(KernelRun kernels,
                                                                  const TaskArguments& arguments,
                                                                  Fault* fault) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Kernels> prepared,
                   KernelsOf(kernels, arguments.place));
  const int first_reporter = next_reporter_;
  ScratchRing scratch(kernels, arguments.scratch);
  std::vector<BoundKernel> bound;
  for (size_t i = 0; i < kernels.size(); ++i) {
    bound.push_back(Bind(kernels, i, *(*prepared)[i],
                         {.slots = arguments.slots,
                          .scratch = scratch.Take(CudaScratchBytes(*kernels[i])),
                          .first_row = arguments.first_row,
                          .fault = {fault, next_reporter_++}}));
  }
  const bool uses_graphs = UsesFastPath("graphs");
  const size_t size = uses_graphs ? kMostKernelsInGraph : kKernelsInPlainPiece;
  std::vector<TaskOperation::Piece> pieces;
  for (size_t first = 0; first < kernels.size(); first += size) {
    const auto some = absl::MakeConstSpan(bound).subspan(first, size);
    ASSIGN_OR_RETURN(pieces.emplace_back(), uses_graphs
                                                ? GraphOf(kernels.subspan(first, size), some)
                                                : PlainPiece(some, arguments.slots));
  }
  return std::make_unique<TaskOperation>(prepared, std::move(pieces), first_reporter);
}

// A graph is known by the address of its first kernel, so it must not outlast that.
void TaskCache::ForgetUnused() {
  const auto is_unused = [](const auto& entry) { return entry.second.use_count() == 1; };
  std::erase_if(graphs_, is_unused);
  std::erase_if(prepared_, is_unused);
}

absl::StatusOr<std::shared_ptr<const Kernels>> TaskCache::KernelsOf(KernelRun kernels,
                                                                    const MeshPlace& given) {
  const bool has_tiles = std::ranges::any_of(
      kernels, [](const proto::Kernel* kernel) { return TilesOf(*kernel) != nullptr; });
  const MeshPlace place = has_tiles ? given : MeshPlace();
  std::shared_ptr<Kernels>& prepared = prepared_[{kernels.data(), kernels.size(), place}];
  if (prepared == nullptr) prepared = std::make_shared<Kernels>();
  while (prepared->size() < kernels.size()) {
    const size_t i = prepared->size();
    const bool takes_next = TakesNext(kernels, i);
    ASSIGN_OR_RETURN(auto kernel, takes_next
                                      ? PrepareGeluProduct(*kernels[i], *kernels[i + 1], context_)
                                      : PrepareCudaKernel(*kernels[i], place, context_));
    prepared->push_back(std::move(kernel));
    if (takes_next) prepared->push_back(KernelOfSteps({}));
  }
  return prepared;
}

absl::StatusOr<TaskOperation::Piece> TaskCache::GraphOf(KernelRun kernels,
                                                        absl::Span<const BoundKernel> bound) {
  std::pair key(bound.front().kernel, KeyOfGraph(kernels, bound));
  auto found = graphs_.find(key);
  if (found == graphs_.end()) {
    if (capturing_stream_ == nullptr) {
      ASSIGN_OR_RETURN(capturing_stream_, resources_.CreateStream(/*urgent=*/false));
    }
    ASSIGN_OR_RETURN(KernelGraph graph, KernelGraph::Capture(bound, capturing_stream_));
    found = graphs_.emplace(std::move(key), std::make_shared<KernelGraph>(std::move(graph))).first;
  }
  return [graph = found->second](cudaStream_t stream) { return graph->Launch(stream); };
}

}  // namespace pipeshard::cuda
