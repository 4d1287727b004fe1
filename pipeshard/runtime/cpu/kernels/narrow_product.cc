#include "pipeshard/runtime/cpu/kernels/narrow_product.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/blocked_product.h"

namespace pipeshard::cpu {
namespace {

using ProductInFloats = ProductOf<StoredMatrix, Matrix<float>>;

absl::Status MultiplyIntoFloats(const ProductInFloats& product, float factor, float* scratch) {
  const auto& [rows, columns, depth, a, b, accumulate, c] = product;
  if (a.dtype != DType::kBFloat16 || b.dtype != DType::kBFloat16 || factor != 1 ||
      !HasBFloat16Products()) {
    MultiplyInBlocks({rows, columns, depth, a, b, factor, accumulate ? c : Matrix<float>{}, c},
                     scratch);
    return absl::OkStatus();
  }
  return MultiplyBFloat16WithOneDnn(
      {rows, columns, depth, a.As<BFloat16>(), b.As<BFloat16>(), accumulate, c});
}

}  // namespace

absl::Status MultiplyNarrow(const StoredProduct& product, float factor, float* scratch) {
  const bool narrows = product.c.is_narrow();
  const int64_t row_step = EvenBlock(product.rows, kMatMulBlockRows);
  const int64_t column_step =
      narrows ? std::min(product.columns, kMatMulBlockColumns) : product.columns;
  const Matrix<float> block = {scratch, column_step};
  if (narrows) scratch += RoundUp(row_step * column_step, kMatMulPadding);
  for (int64_t row = 0; row < product.rows; row += row_step) {
    const int64_t rows = std::min(row_step, product.rows - row);
    for (int64_t column = 0; column < product.columns; column += column_step) {
      const int64_t columns = std::min(column_step, product.columns - column);
      const StoredMatrix target = product.c.From(row, column);
      if (narrows && product.accumulate) LoadMatrix(rows, columns, target, block);
      RETURN_IF_ERROR(MultiplyIntoFloats(
          {rows, columns, product.depth, product.a.From(row, 0), product.b.From(0, column),
           product.accumulate, narrows ? block : target.As<float>()},
          factor, scratch));
      if (narrows) StoreMatrix(rows, columns, block, target);
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cpu
