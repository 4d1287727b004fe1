// A choice among launches that the GPU makes as it runs, so that the host never waits for it.
#pragma once

#include <cuda_runtime_api.h>

#include "absl/types/span.h"
#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {

class Switch {
 public:
  // For KernelContext::Shared.
  static absl::StatusOr<std::unique_ptr<Switch>> Create(KernelContext& context);

  // Adds work that runs the branch whose number is then at `choice`, in device memory. Only a graph
  // can branch, so the stream must be capturing.
  absl::Status Capture(const int* choice, absl::Span<const LaunchStep> branches,
                       const KernelArguments& arguments) const;

 private:
  explicit Switch(int gpu) : resources_(gpu) {}

  absl::Status CaptureBranch(const LaunchStep& branch, cudaGraph_t body,
                             KernelArguments arguments) const;

  Resources resources_;
  cudaStream_t branch_stream_ = nullptr;
};

}  // namespace pipeshard::cuda
