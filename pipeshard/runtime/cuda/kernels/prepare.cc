#include "pipeshard/runtime/cuda/kernels/families.h"

namespace pipeshard::cuda {
namespace {

using proto::Kernel;

Family* FamilyOf(const Kernel& kernel) {
  switch (kernel.kind_case()) {
    case Kernel::kElementwise:
      return PrepareElementwise;
    case Kernel::kTakeTile:
      return PrepareTakeTile;
    case Kernel::kMatmul:
      return PrepareMatMul;
    case Kernel::kReduce:
      return PrepareReduce;
    case Kernel::kScan:
      return PrepareScan;
    case Kernel::kSort:
      return PrepareSort;
    case Kernel::kListTokens:
      return PrepareListTokens;
    case Kernel::kRoutedProduct:
    case Kernel::kRoutedWeightGradient:
      return PrepareRoutedProduct;
    case Kernel::kGather:
      return PrepareGather;
    case Kernel::kScatterAdd:
      return PrepareScatterAdd;
    case Kernel::kNorm:
    case Kernel::kNormInputGradient:
    case Kernel::kNormScaleGradient:
      return PrepareNorm;
    case Kernel::kSoftmax:
    case Kernel::kSoftmaxGradient:
    case Kernel::kLogSumExp:
      return PrepareSoftmax;
    case Kernel::kCrossEntropy:
    case Kernel::kCrossEntropyGradient:
      return PrepareCrossEntropy;
    case Kernel::kAttention:
    case Kernel::kAttentionGradient:
      return PrepareAttention;
    case Kernel::kConvolution:
    case Kernel::kConvolutionInputGradient:
    case Kernel::kConvolutionWeightGradient:
      return PrepareConvolution;
    case Kernel::kPooling:
    case Kernel::kPoolingGradient:
      return PreparePooling;
    case Kernel::kCollective:
    case Kernel::KIND_NOT_SET:
      break;
  }
  return nullptr;
}

}  // namespace

std::vector<std::string> KernelContext::notes() const {
  std::vector<std::string> notes;
  for (const auto& [reason, name] : slow_kernels_) {
    notes.push_back(absl::StrCat(reason, "; the first such kernel is '", name, "'"));
  }
  return notes;
}

Prepared PrepareCudaKernel(const Kernel& kernel, const MeshPlace& place, KernelContext& context) {
  Family* const family = FamilyOf(kernel);
  if (family == nullptr) return absl::InternalError("a collective is not a kernel to launch");
  return At(absl::StrCat("kernel '", kernel.name(), "'"), family(kernel, place, context));
}

}  // namespace pipeshard::cuda
