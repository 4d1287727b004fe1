#pragma once

#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/graph.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"
#include "pipeshard/runtime/cuda/operation.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard::cuda {

using Kernels = std::vector<std::unique_ptr<CudaKernel>>;

class TaskOperation final : public CudaOperation {
 public:
  // Puts some kernels on the stream, which then adds an event by which it follows the GPU.
  using Piece = std::function<absl::Status(cudaStream_t)>;

  // Its kernels report faults under the numbers from `first_reporter` on.
  TaskOperation(std::shared_ptr<const Kernels> kernels, std::vector<Piece> pieces,
                int first_reporter)
      : kernels_(std::move(kernels)), pieces_(std::move(pieces)), first_reporter_(first_reporter) {}

  Kind kind() const override { return Kind::kKernels; }
  absl::StatusOr<Step> Advance(cudaStream_t stream) override;
  std::string MissingRanks() const override { return ""; }

  // OK unless one of its kernels made the report.
  absl::Status DescribeFault(const Fault& fault) const;

 private:
  const std::shared_ptr<const Kernels> kernels_;
  const std::vector<Piece> pieces_;
  const int first_reporter_;
  size_t next_ = 0;
};

// Prepares the kernels of each distinct task of one device once, and captures each distinct graph
// of them once. The GPU must be current.
class TaskCache {
 public:
  TaskCache(Resources& resources, int architecture, int multiprocessors)
      : resources_(resources), context_(architecture, multiprocessors) {}

  // The result must not outlive the cache.
  absl::StatusOr<std::unique_ptr<TaskOperation>> Prepare(KernelRun kernels,
                                                         const TaskArguments& arguments,
                                                         Fault* fault);
  void ForgetUnused();
  std::vector<std::string> notes() const { return context_.notes(); }

 private:
  absl::StatusOr<std::shared_ptr<const Kernels>> KernelsOf(KernelRun kernels,
                                                           const MeshPlace& given);
  absl::StatusOr<TaskOperation::Piece> GraphOf(KernelRun kernels,
                                               absl::Span<const BoundKernel> bound);

  Resources& resources_;
  KernelContext context_;
  cudaStream_t capturing_stream_ = nullptr;
  // By the run, and by the MeshPlace if it has tiles.
  std::map<std::tuple<const proto::Kernel* const*, size_t, MeshPlace>, std::shared_ptr<Kernels>>
      prepared_;
  // By the first kernel, and all that the kernels use of their arguments.
  std::map<std::pair<const CudaKernel*, std::vector<int64_t>>, std::shared_ptr<KernelGraph>>
      graphs_;
  int next_reporter_ = 1;
};

}  // namespace pipeshard::cuda
