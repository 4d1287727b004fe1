// A mask that is data is most often padding or packing. The GPU surveys each batch's, and gives it
// to cuDNN as lengths and offsets if it can, and else to our own kernels.
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/attention/documents.h"
#include "pipeshard/runtime/cuda/kernels/attention/flash_attention.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/switch.h"

namespace pipeshard::cuda {
namespace {

template <typename T>
T* ListAt(int64_t offset, const KernelArguments& arguments) {
  return reinterpret_cast<T*>(arguments.scratch + offset);
}

class PaddedKernel final : public CudaKernel {
 public:
  PaddedKernel(std::unique_ptr<FlashKernel> flash, const Switch& chooser, int examples)
      : flash_(std::move(flash)),
        switch_(chooser),
        examples_(examples),
        taken_bytes_(flash_->scratch_bytes()),
        kind_(Take<int>(1)),
        lengths_{Take<int>(examples), Take<int>(examples)},
        branches_({[this](const KernelArguments& arguments) {
          return flash_->LaunchSurveyed(arguments);
        }}) {}

  // In the order of MaskKind.
  absl::Status AddPaddedBranch(const proto::Kernel& kernel, bool causal, KernelContext& context) {
    ASSIGN_OR_RETURN(LaunchStep attend,
                     CudnnAttentionStep(kernel, {causal, lengths_}, taken_bytes_, context));
    branches_.emplace_back([this, attend = std::move(attend)](const KernelArguments& arguments) {
      RETURN_IF_ERROR(attend(arguments));
      const FlashAttention operands = flash_->OperandsOf(arguments);
      if (operands.dk.data == nullptr) return absl::OkStatus();
      const int* lengths = ListAt<int>(lengths_.keys, arguments);
      return Check(LaunchKeyClearing(operands, lengths, arguments.stream), "clearing gradients");
    });
    return absl::OkStatus();
  }

  // It comes last. Only one branch runs, so its lists may lie where the others have their work.
  absl::Status AddPackedBranch(const proto::Kernel& kernel, KernelContext& context) {
    const int64_t positions = AttentionViews(kernel).q.shape(2);
    const int64_t most = examples_ * CeilDiv(positions, kLeastMeanDocument);
    const int64_t lengths = Take<int>(most);
    const Packing packing = {
        Take<int>(examples_ * positions),
        {lengths, lengths},
        {most, Take<int64_t>(most + 1), Take<int64_t>(most + 1), Take<int64_t>(most + 1)}};
    ASSIGN_OR_RETURN(LaunchStep attend,
                     PackedAttentionStep(kernel, {true, packing.lengths, packing.documents},
                                         taken_bytes_, context));
    branches_.push_back(std::move(attend));
    packing_ = packing;
    return absl::OkStatus();
  }

  absl::Status Launch(const KernelArguments& arguments) const override {
    PaddingSurvey survey = {flash_->MaskOf(arguments), examples_, ListAt<int>(kind_, arguments),
                            ListAt<int>(lengths_.queries, arguments),
                            ListAt<int>(lengths_.keys, arguments)};
    if (packing_) survey.mask.starts = ListAt<int>(packing_->starts, arguments);
    CUDA_TRY(LaunchMaskSurvey, survey.mask, arguments.stream);
    CUDA_TRY(LaunchPaddingSurvey, survey, arguments.stream);
    if (packing_)
      CUDA_TRY(LaunchDocumentSurvey, SurveyOf(*packing_, survey, arguments), arguments.stream);
    return switch_.Capture(survey.kind, branches_, arguments);
  }

 private:
  struct Packing {
    int64_t starts = 0;
    CudnnLengths lengths;
    CudnnDocuments documents;
  };

  // The surveys' results follow our kernels' scratch, and cuDNN has the rest.
  template <typename T>
  int64_t Take(int64_t count) {
    const int64_t bytes = RoundUp(count * int64_t{sizeof(T)}, kCudaScratchAlignment);
    return std::exchange(taken_bytes_, taken_bytes_ + bytes);
  }

  DocumentSurvey SurveyOf(const Packing& packing, const PaddingSurvey& padding,
                          const KernelArguments& arguments) const {
    const FlashAttention sizes = flash_->OperandsOf(arguments);
    const auto offsets = [&](int64_t list, int heads, int width) {
      return DocumentOffsets{ListAt<int64_t>(list, arguments), int64_t{heads} * width};
    };
    return {.mask = padding.mask,
            .examples = examples_,
            .most = static_cast<int>(packing.documents.count),
            .kind = padding.kind,
            .packed_kind = static_cast<int>(branches_.size()) - 1,
            .lengths = ListAt<int>(packing.lengths.keys, arguments),
            .offsets = {offsets(packing.documents.queries, sizes.heads, sizes.q.width),
                        offsets(packing.documents.keys, sizes.key_heads, sizes.k.width),
                        offsets(packing.documents.statistics, sizes.heads, 1)}};
  }

  const std::unique_ptr<FlashKernel> flash_;
  const Switch& switch_;
  const int examples_;
  int64_t taken_bytes_;
  const int64_t kind_;
  const CudnnLengths lengths_;
  std::optional<Packing> packing_;
  std::vector<LaunchStep> branches_;
};

}  // namespace

Prepared PreparePaddedAttention(const proto::Kernel& kernel, KernelContext& context) {
  const AttentionViews views(kernel);
  ASSIGN_OR_RETURN(std::unique_ptr<FlashKernel> flash, FlashKernel::Create(kernel, {}));
  ASSIGN_OR_RETURN(const Switch* chooser, context.Shared<Switch>());
  auto padded = std::make_unique<PaddedKernel>(std::move(flash), *chooser, views.q.shape(0));
  RETURN_IF_ERROR(padded->AddPaddedBranch(kernel, /*causal=*/true, context));
  // Where a causal kernel's queries all see the same keys, the causal branch holds too.
  if (!views.options.causal()) {
    RETURN_IF_ERROR(padded->AddPaddedBranch(kernel, /*causal=*/false, context));
  }
  if (!SuitsPacking(views, context.architecture()) || !UsesFastPath("cudnn-packing")) return padded;
  if (const absl::Status status = padded->AddPackedBranch(kernel, context); !status.ok()) {
    if (!absl::IsUnimplemented(status)) return status;
    context.NoteSlowPath(kernel, absl::StrCat("packed rows would take a slower kernel than "
                                              "cuDNN's, since ",
                                              status.message()));
  }
  return padded;
}

}  // namespace pipeshard::cuda
