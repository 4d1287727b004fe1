#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "pipeshard/runtime/cuda/kernel.h"
#include "pipeshard/runtime/cuda/operation.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard::cuda {

using Kernels = std::vector<std::unique_ptr<CudaKernel>>;

class TaskOperation final : public CudaOperation {
 public:
  // Its kernels report faults under the numbers from `first`'s on.
  TaskOperation(const Kernels& kernels, TaskArguments arguments, FaultReporter first);

  Kind kind() const override { return Kind::kKernels; }
  absl::StatusOr<Step> Advance(cudaStream_t stream) override;
  std::string MissingRanks() const override { return ""; }

  // OK unless one of its kernels made the report.
  absl::Status DescribeFault(const Fault& fault) const;

 private:
  const Kernels& kernels_;
  TaskArguments arguments_;
  const FaultReporter first_;
  size_t next_ = 0;
};

// Prepares the kernels of each distinct task of one device once. The GPU must be current.
class TaskCache {
 public:
  TaskCache(int architecture, int multiprocessors) : context_(architecture, multiprocessors) {}

  // The result must not outlive the cache.
  absl::StatusOr<std::unique_ptr<TaskOperation>> Prepare(KernelRun kernels, TaskArguments arguments,
                                                         Fault* fault);

 private:
  KernelContext context_;
  // By the run, and by the MeshPlace if it has tiles.
  std::map<std::tuple<const proto::Kernel* const*, size_t, int, int, int>, Kernels> prepared_;
  int next_reporter_ = 1;
};

}  // namespace pipeshard::cuda
