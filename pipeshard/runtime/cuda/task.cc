#include "pipeshard/runtime/cuda/task.h"

#include <algorithm>

#include "pipeshard/plan/cuda_scratch.h"

namespace pipeshard::cuda {
namespace {

// The stream puts an event after each piece, by which it follows the GPU.
constexpr size_t kKernelsInPiece = 4;

std::byte* AlignScratch(std::byte* scratch) {
  const uintptr_t excess = reinterpret_cast<uintptr_t>(scratch) % kCudaScratchAlignment;
  return excess == 0 ? scratch : scratch + (kCudaScratchAlignment - excess);
}

}  // namespace

TaskOperation::TaskOperation(const Kernels& kernels, TaskArguments arguments, FaultReporter first)
    : kernels_(kernels), arguments_(std::move(arguments)), first_(first) {
  arguments_.scratch = AlignScratch(arguments_.scratch);
}

absl::StatusOr<CudaOperation::Step> TaskOperation::Advance(cudaStream_t stream) {
  for (const size_t end = std::min(next_ + kKernelsInPiece, kernels_.size()); next_ < end;
       ++next_) {
    RETURN_IF_ERROR(kernels_[next_]->Launch(
        {.slots = arguments_.slots,
         .scratch = arguments_.scratch,
         .first_row = arguments_.first_row,
         .stream = stream,
         .fault = {first_.fault, first_.number + static_cast<int>(next_)}}));
  }
  if (next_ < kernels_.size()) return Step::kMoved;
  next_ = 0;
  return Step::kIssued;
}

absl::Status TaskOperation::DescribeFault(const Fault& fault) const {
  const int index = fault.reporter - first_.number;
  if (index < 0 || index >= std::ssize(kernels_)) return absl::OkStatus();
  return kernels_[index]->DescribeFault(fault);
}

absl::StatusOr<std::unique_ptr<TaskOperation>> TaskCache::Prepare(KernelRun kernels,
                                                                  TaskArguments arguments,
                                                                  Fault* fault) {
  const bool has_tiles = std::ranges::any_of(
      kernels, [](const proto::Kernel* kernel) { return TilesOf(*kernel) != nullptr; });
  const MeshPlace place = has_tiles ? arguments.place : MeshPlace();
  Kernels& prepared =
      prepared_[{kernels.data(), kernels.size(), place.devices, place.columns, place.position}];
  while (prepared.size() < kernels.size()) {
    ASSIGN_OR_RETURN(auto kernel, PrepareCudaKernel(*kernels[prepared.size()], place, context_));
    prepared.push_back(std::move(kernel));
  }
  const FaultReporter first = {fault, next_reporter_};
  next_reporter_ += static_cast<int>(kernels.size());
  return std::make_unique<TaskOperation>(prepared, std::move(arguments), first);
}

}  // namespace pipeshard::cuda
