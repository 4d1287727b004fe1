// Turns a kernel's views into the operands of flash.h.
#pragma once

#include <memory>

#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/runtime/cuda/kernels/attention/flash.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

class FlashKernel final : public CudaKernel {
 public:
  // Gives kUnimplemented for what it refuses. paths.h says what it needs.
  static absl::StatusOr<std::unique_ptr<FlashKernel>> Create(const proto::Kernel& kernel,
                                                             const QueryPositions& positions);

  absl::Status Launch(const KernelArguments& arguments) const override;

  // For a caller that surveys the mask itself.
  ScoreMask MaskOf(const KernelArguments& arguments) const;
  FlashAttention OperandsOf(const KernelArguments& arguments) const;
  absl::Status LaunchSurveyed(const KernelArguments& arguments) const;
  // What it takes of the scratch, from the start.
  int64_t scratch_bytes() const { return scratch_bytes_; }

 private:
  FlashKernel(proto::Kernel kernel, const QueryPositions& positions);

  int64_t Take(int64_t bytes);

  const proto::Kernel kernel_;
  const AttentionViews views_;
  FlashAttention sizes_;
  // In the scratch.
  int64_t offsets_ = 0;
  int64_t prefixes_ = 0;
  int64_t cells_ = 0;
  int64_t summaries_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace pipeshard::cuda
