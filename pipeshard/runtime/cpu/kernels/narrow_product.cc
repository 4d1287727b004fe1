#include "pipeshard/runtime/cpu/kernels/narrow_product.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/blocked_product.h"
#include "pipeshard/runtime/cpu/kernels/onednn.h"

namespace pipeshard::cpu {
namespace {

absl::Status MultiplyIntoFloats(const StoredProduct& product, bool closes_gaps, float* scratch) {
  const auto& [rows, columns, terms, a, b, factor, accumulate, stored] = product;
  const Matrix<float> c = stored.As<float>();
  if (UsesBFloat16Products(product)) {
    return MultiplyBFloat16WithOneDnn(
        {rows.size(), columns, terms.size(), a.As<BFloat16>(), b.As<BFloat16>(), accumulate, c});
  }
  MultiplyInBlocks({rows, columns, terms, a, b, factor, accumulate ? c : Matrix<float>{}, c,
                    closes_gaps ? rows.size() : rows},
                   scratch);
  return absl::OkStatus();
}

}  // namespace

bool UsesBFloat16Products(const StoredProduct& product) {
  return product.a.dtype == DType::kBFloat16 && product.b.dtype == DType::kBFloat16 &&
         product.factor == 1 && HasBFloat16Products();
}

absl::Status MultiplyNarrow(const StoredProduct& product, float* scratch) {
  if (!product.c.is_narrow()) return MultiplyIntoFloats(product, /*closes_gaps=*/false, scratch);
  const int64_t row_step = EvenBlock(product.rows.size(), kMatMulBlockRows);
  const int64_t column_step = std::min(product.columns, kMatMulBlockColumns);
  const Matrix<float> sums = {scratch, column_step};
  scratch += RoundUp(row_step * column_step, kMatMulPadding);
  StoredProduct block = product;
  block.c = AsStored(sums);
  for (int64_t row = 0; row < product.rows.size(); row += row_step) {
    block.rows = product.rows.Part(row, std::min(row_step, product.rows.size() - row));
    block.a = product.a.From(product.rows[row], 0);
    for (int64_t column = 0; column < product.columns; column += column_step) {
      block.columns = std::min(column_step, product.columns - column);
      block.b = product.b.From(0, column);
      const StoredMatrix target = product.c.From(product.rows[row], column);
      for (const auto& [place, first, count] : block.rows.Runs()) {
        if (product.accumulate)
          LoadMatrix(count, block.columns, target.From(first, 0), sums.From(place, 0));
      }
      RETURN_IF_ERROR(MultiplyIntoFloats(block, /*closes_gaps=*/true, scratch));
      for (const auto& [place, first, count] : block.rows.Runs())
        StoreMatrix(count, block.columns, sums.From(place, 0), target.From(first, 0));
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cpu
