#include "pipeshard/plan/backends/cuda_row_scratch.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/kernels/routed_shape.h"

namespace pipeshard {
namespace {

int64_t ReductionBytes(int64_t outer, int64_t n, int64_t inner) {
  const int64_t pieces = CudaReductionPieces(outer, n, inner);
  return pieces == 1 ? 0 : outer * pieces * inner * kFloatBytes;
}

}  // namespace

int64_t CudaReductionPieces(int64_t outer, int64_t n, int64_t inner) {
  constexpr int64_t kBusyBlocks = 1024;
  constexpr int64_t kColumnsOfABlock = 64;
  constexpr int64_t kLeastElementsOfABlock = 8192;
  if (outer == 0 || n == 0 || inner == 0) return 1;
  const int64_t blocks = inner == 1 ? outer : CeilDiv(outer * inner, kColumnsOfABlock);
  const int64_t wanted = std::min(kBusyBlocks, outer * n * inner / kLeastElementsOfABlock);
  return std::max<int64_t>(wanted / blocks, 1);
}

CudaScatterScratch::CudaScatterScratch(int64_t updates, int64_t width) {
  // CUB keeps 256 counts for each byte of a key, and for each tile of over a thousand items.
  const int64_t sort_bytes = (int64_t{32} << 10) + 2 * updates;
  list_bytes = RoundUp(updates * int64_t{sizeof(int64_t)}, kCudaScratchAlignment);
  run_sums = 4 * list_bytes;
  sort_space =
      run_sums + RoundUp(updates / kCudaScatterRun * width * kFloatBytes, kCudaScratchAlignment);
  end = sort_space + sort_bytes;
}

CudaRoutedScratch::CudaRoutedScratch(int64_t experts, int64_t slots, int64_t summed_width)
    : order(RoundUp((experts + 1) * int64_t{sizeof(int64_t)}, kCudaScratchAlignment)),
      terms(order + RoundUp(slots * int64_t{sizeof(int64_t)}, kCudaScratchAlignment)),
      end(terms + slots * summed_width * kFloatBytes) {}

int64_t CudaRowScratchBytes(const proto::Kernel& kernel) {
  if (IsRouted(kernel)) {
    const RoutedShape routed(kernel);
    return CudaRoutedScratch(routed.held(), routed.slots(), routed.sums_slots() ? routed.n() : 0)
        .end;
  }
  const auto& shape = kernel.inputs(0).shape();
  if (NumElements(shape) == 0) return 0;
  if (kernel.has_reduce()) return ReductionBytes(shape[0], shape[1], shape[2]);
  if (kernel.has_norm_scale_gradient()) return ReductionBytes(1, shape[0], shape[1]);
  if (kernel.has_norm_input_gradient() && kernel.outputs_size() > 1) {
    const int64_t blocks = std::min(shape[0], kCudaNormGradientBlocks);
    return std::max(ReductionBytes(1, shape[0], shape[1]),
                    (kernel.outputs_size() - 1) * blocks * shape[1] * kFloatBytes);
  }
  if (kernel.has_scatter_add()) return CudaScatterScratch(shape[0] * shape[1], shape[2]).end;
  return 0;
}

}  // namespace pipeshard
