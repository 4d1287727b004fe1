#include "pipeshard/plan/backends/cuda_live_rows.h"

#include <algorithm>
#include <utility>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

int64_t ElementBytes(const proto::View& view) { return SizeOf(ToDType(view.type())); }

// Whether each index of `dim` has one run of whole, aligned units.
bool CanMoveAlong(const proto::View& matrix, int dim) {
  const auto is_whole = [&](int64_t elements) {
    return elements * ElementBytes(matrix) % kCudaMovedBytes == 0;
  };
  return matrix.strides(1 - dim) == 1 && is_whole(matrix.shape(1 - dim)) &&
         is_whole(matrix.strides(dim)) && matrix.offset() % kCudaMovedBytes == 0;
}

bool CanCompact(const proto::Kernel& product) {
  const proto::View* const live = ProductLive(product);
  const proto::View& a = product.inputs(0);
  const proto::View& result = product.outputs(0);
  const proto::View* const bias = ProductBias(product);
  if (live == nullptr || live->shape(0) > INT32_MAX || NumElements(a.shape()) == 0 ||
      NumElements(result.shape()) == 0 || ProductFactor(product) != nullptr) {
    return false;
  }
  if (product.matmul().skips() == proto::MatMul::ROWS) {
    return CanMoveAlong(a, 0) && CanMoveAlong(result, 0) && !product.accumulate() &&
           (bias == nullptr || bias->offset() % kCudaMovedBytes == 0);
  }
  return CanMoveAlong(a, 1) && CanMoveAlong(product.inputs(1), 0) &&
         result.type() == proto::FLOAT32 && bias == nullptr && ProductAddend(product) == nullptr;
}

}  // namespace

CudaLiveRows::CudaLiveRows(const proto::Kernel& product, const CudaLiveCosts& costs) {
  constexpr double kWorthwhile = 0.95;
  if (!CanCompact(product)) return;
  const bool skips_rows = product.matmul().skips() == proto::MatMul::ROWS;
  const proto::View& a = product.inputs(0);
  const proto::View& other = skips_rows ? product.outputs(0) : product.inputs(1);
  const proto::View& shared = skips_rows ? product.inputs(1) : product.outputs(0);
  const int64_t all = ProductLive(product)->shape(0);
  const int64_t a_bytes = a.shape(skips_rows ? 1 : 0) * ElementBytes(a);
  const int64_t other_bytes = other.shape(1) * ElementBytes(other);

  // Times count the bytes that could be moved meanwhile.
  const auto number = [](int64_t count) { return static_cast<double>(count); };
  const double multiply_one =
      2 * number(NumElements(shared.shape())) /
      (CudaOperandType(product) == proto::FLOAT32 ? costs.float_flops_per_byte
                                                  : costs.narrow_flops_per_byte);
  const double whole = number(all) * multiply_one;
  chunk = costs.most_copied_bytes / (a_bytes + other_bytes) / costs.grain * costs.grain;
  if (whole < costs.least_bytes || chunk == 0) return;
  const double of_a_further_chunk = (skips_rows ? 1 : 2) * number(TypeOf(shared).bytes());
  const double of_the_addend = ProductAddend(product) != nullptr ? 3 * number(other_bytes) : 0;
  for (int part = 1; part <= kCudaMostLiveSizes; ++part) {
    const int64_t size = RoundUp(CeilDiv(all, kCudaMostLiveSizes + 1) * part, costs.grain);
    const double time = number(size) * (multiply_one + 2 * number(a_bytes + other_bytes)) +
                        number(CeilDiv(size, chunk) - 1) * of_a_further_chunk +
                        number(skips_rows ? all - size : 0) * number(other_bytes) +
                        number(all) * of_the_addend;
    if (time < kWorthwhile * whole && (sizes.empty() || size > sizes.back())) sizes.push_back(size);
  }
  if (sizes.empty()) return;

  chunk = std::min(chunk, sizes.back());
  bytes = LayOutCudaProduct(product).bytes;
  const auto take = [&](int64_t more) {
    return std::exchange(bytes, bytes + RoundUp(more, kCudaScratchAlignment));
  };
  choice = take(sizeof(int32_t));
  order = take(all * int64_t{sizeof(int32_t)});
  copy_of_a = take(chunk * a_bytes);
  other_copy = take(chunk * other_bytes);
}

}  // namespace pipeshard
