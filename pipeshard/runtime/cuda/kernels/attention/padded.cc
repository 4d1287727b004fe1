// A mask that is data is most often padding. The GPU surveys each batch's, and gives it to cuDNN as
// lengths if it can, and else to our own kernels.
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/runtime/cuda/kernels/attention/flash_attention.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/switch.h"

namespace pipeshard::cuda {
namespace {

class PaddedKernel final : public CudaKernel {
 public:
  PaddedKernel(std::unique_ptr<FlashKernel> flash, const Switch& chooser, int examples)
      : flash_(std::move(flash)),
        switch_(chooser),
        examples_(examples),
        list_bytes_(RoundUp(examples * int64_t{sizeof(int)}, kCudaScratchAlignment)),
        branches_({[this](const KernelArguments& arguments) {
          return flash_->LaunchSurveyed(arguments);
        }}) {}

  // In the order of MaskKind.
  absl::Status AddCudnnBranch(const proto::Kernel& kernel, bool causal, KernelContext& context) {
    const CudnnMask mask = {causal, CudnnLengths{List(1), List(2)}};
    ASSIGN_OR_RETURN(LaunchStep attend, CudnnAttentionStep(kernel, mask, List(3), context));
    branches_.emplace_back([this, attend = std::move(attend)](const KernelArguments& arguments) {
      RETURN_IF_ERROR(attend(arguments));
      const FlashAttention operands = flash_->OperandsOf(arguments);
      if (operands.dk.data == nullptr) return absl::OkStatus();
      const auto* lengths = reinterpret_cast<const int*>(arguments.scratch + List(2));
      return Check(LaunchKeyClearing(operands, lengths, arguments.stream), "clearing gradients");
    });
    return absl::OkStatus();
  }

  absl::Status Launch(const KernelArguments& arguments) const override {
    const auto list = [&](int i) { return reinterpret_cast<int*>(arguments.scratch + List(i)); };
    const PaddingSurvey survey = {flash_->MaskOf(arguments), examples_, list(0), list(1), list(2)};
    CUDA_TRY(LaunchMaskSurvey, survey.mask, arguments.stream);
    CUDA_TRY(LaunchPaddingSurvey, survey, arguments.stream);
    return switch_.Capture(survey.kind, branches_, arguments);
  }

 private:
  // The survey's three results follow our kernels' scratch, and cuDNN has the rest.
  int64_t List(int number) const { return flash_->scratch_bytes() + number * list_bytes_; }

  const std::unique_ptr<FlashKernel> flash_;
  const Switch& switch_;
  const int examples_;
  const int64_t list_bytes_;
  std::vector<LaunchStep> branches_;
};

}  // namespace

Prepared PreparePaddedAttention(const proto::Kernel& kernel, KernelContext& context) {
  const AttentionViews views(kernel);
  ASSIGN_OR_RETURN(std::unique_ptr<FlashKernel> flash, FlashKernel::Create(kernel, {}));
  ASSIGN_OR_RETURN(const Switch* chooser, context.Shared<Switch>());
  auto padded = std::make_unique<PaddedKernel>(std::move(flash), *chooser, views.q.shape(0));
  RETURN_IF_ERROR(padded->AddCudnnBranch(kernel, /*causal=*/true, context));
  // Where a causal kernel's queries all see the same keys, the causal branch holds too.
  if (!views.options.causal()) {
    RETURN_IF_ERROR(padded->AddCudnnBranch(kernel, /*causal=*/false, context));
  }
  return padded;
}

}  // namespace pipeshard::cuda
