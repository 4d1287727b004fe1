#include "pipeshard/runtime/cpu/kernels/narrow_product.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/scratch.h"

namespace pipeshard::cpu {
namespace {

using ProductInFloats = ProductOf<StoredMatrix, Matrix<float>>;

// The size of the fewest equal parts that are no larger than `most`.
int64_t PartSize(int64_t size, int64_t most) { return CeilDiv(size, CeilDiv(size, most)); }

void Scale(int64_t rows, int64_t columns, float factor, Matrix<float> block) {
  for (int64_t row = 0; row < rows; ++row) {
    float* values = &block(row, 0);
#pragma omp simd
    for (int64_t column = 0; column < columns; ++column) values[column] *= factor;
  }
}

// Widens a block of a, and then each panel of b that meets it.
absl::Status MultiplyWidened(const ProductInFloats& product, float factor, float* scratch) {
  const Matrix<float> panel = {scratch, kMatMulPanelColumns};
  const Matrix<float> block = {scratch + kMatMulPanelRows * kMatMulPanelColumns,
                               WidenedRowFloats(product.depth)};
  const int64_t step = PartSize(product.depth, kMatMulPanelRows);
  for (int64_t first = 0; first < product.depth; first += step) {
    const int64_t depth = std::min(step, product.depth - first);
    LoadMatrix(product.rows, depth, product.a.From(0, first), block);
    if (factor != 1) Scale(product.rows, depth, factor, block);
    for (int64_t column = 0; column < product.columns; column += kMatMulPanelColumns) {
      const int64_t columns = std::min(kMatMulPanelColumns, product.columns - column);
      LoadMatrix(depth, columns, product.b.From(first, column), panel);
      RETURN_IF_ERROR(
          MultiplyWithOneDnn({product.rows, columns, depth, block, panel,
                              product.accumulate || first > 0, product.c.From(0, column)}));
    }
  }
  return absl::OkStatus();
}

absl::Status MultiplyIntoFloats(const ProductInFloats& product, float factor, float* scratch) {
  const auto& [rows, columns, depth, a, b, accumulate, c] = product;
  if (a.dtype != DType::kBFloat16 || b.dtype != DType::kBFloat16 || factor != 1 ||
      !HasBFloat16Products()) {
    return MultiplyWidened(product, factor, scratch);
  }
  return MultiplyBFloat16WithOneDnn(
      {rows, columns, depth, a.As<BFloat16>(), b.As<BFloat16>(), accumulate, c});
}

}  // namespace

absl::Status MultiplyNarrow(const StoredProduct& product, float factor, float* scratch) {
  const bool narrows = product.c.is_narrow();
  const int64_t row_step = PartSize(product.rows, kMatMulBlockRows);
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
