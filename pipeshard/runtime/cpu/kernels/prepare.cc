#include <omp.h>

#include <algorithm>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

#include "pipeshard/base/check.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"

namespace pipeshard {
namespace {

// Arithmetic on denormal numbers is many times slower, and small gradients are full of them.
void FlushDenormals() {
#if defined(__x86_64__)
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#endif
}

class NothingToDo : public CpuKernel {
 public:
  absl::Status Run(const KernelArguments& /*arguments*/) const override { return absl::OkStatus(); }
};

bool IsEmpty(const proto::View& view) { return NumElements(view.shape()) == 0; }

}  // namespace

std::unique_ptr<CpuKernel> PrepareCpuKernel(const proto::Kernel& kernel, const MeshPlace& place) {
  using proto::Kernel;
  if (std::ranges::all_of(kernel.outputs(), IsEmpty)) return std::make_unique<NothingToDo>();
  const proto::Tiles* tiles = TilesOf(kernel);
  const int64_t begin = tiles == nullptr ? 0 : place.Tile(*tiles).begin;
  // clang-format off
  switch (kernel.kind_case()) {
    case Kernel::kElementwise: return cpu::PrepareElementwise(kernel);
    case Kernel::kMatmul: return cpu::PrepareMatMul(kernel);
    case Kernel::kReduce: return cpu::PrepareReduce(kernel);
    case Kernel::kScan: return cpu::PrepareScan(kernel);
    case Kernel::kSort: return cpu::PrepareSort(kernel);
    case Kernel::kListTokens: return cpu::PrepareListTokens(kernel, place.Rank(TilesOf(kernel)->axes()));
    case Kernel::kRoutedProduct:
    case Kernel::kRoutedWeightGradient: return cpu::PrepareRoutedProduct(kernel, begin);
    case Kernel::kTakeTile: return cpu::PrepareTakeTile(kernel, begin);
    case Kernel::kGather: return cpu::PrepareGather(kernel, begin);
    case Kernel::kScatterAdd: return cpu::PrepareScatterAdd(kernel, begin);
    case Kernel::kNorm: return cpu::PrepareNorm(kernel);
    case Kernel::kNormInputGradient: return cpu::PrepareNormInputGradient(kernel);
    case Kernel::kNormScaleGradient: return cpu::PrepareNormScaleGradient(kernel);
    case Kernel::kSoftmax: return cpu::PrepareSoftmax(kernel);
    case Kernel::kSoftmaxGradient: return cpu::PrepareSoftmaxGradient(kernel);
    case Kernel::kAttention:
    case Kernel::kAttentionGradient: return cpu::PrepareAttention(kernel, place);
    case Kernel::kLogSumExp: return cpu::PrepareLogSumExp(kernel);
    case Kernel::kCrossEntropy: return cpu::PrepareCrossEntropy(kernel, begin);
    case Kernel::kCrossEntropyGradient: return cpu::PrepareCrossEntropyGradient(kernel, begin);
    case Kernel::kConvolution:
    case Kernel::kConvolutionInputGradient:
    case Kernel::kConvolutionWeightGradient: return cpu::PrepareConvolution(kernel);
    case Kernel::kPooling:
    case Kernel::kPoolingGradient: return cpu::PreparePlanewise(kernel);
    case Kernel::kCollective:
    case Kernel::KIND_NOT_SET: break;
  }
  // clang-format on
  CheckFailed("a kernel that computes, and has passed CheckKernel", __FILE__, __LINE__);
}

void PrepareThreadForKernels() {
  omp_set_num_threads(1);
  FlushDenormals();
}

}  // namespace pipeshard
