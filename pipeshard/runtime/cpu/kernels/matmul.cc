// Matrix products. oneDNN computes all but the smallest.
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/kernel_check.h"
#include "pipeshard/plan/scratch.h"
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/narrow_product.h"
#include "pipeshard/runtime/cpu/kernels/onednn.h"
#include "pipeshard/runtime/cpu/kernels/staging.h"
#include "pipeshard/runtime/cpu/kernels/targets.h"
#include "pipeshard/runtime/cpu/kernels/tiling.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/matmul.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Whether a call to oneDNN, at about half a microsecond, would cost more than it saves. It has
// better routines for products with a vector at any size.
bool IsTiny(const Product& product) {
  constexpr int64_t kLargestSide = 128;
  constexpr int64_t kMostTerms = int64_t{64} * 64 * 64;
  static_assert(2 * kLargestSide * kLargestSide <= kMatMulPanelRows * kMatMulPanelColumns);
  return std::min(product.rows, product.columns) > 1 &&
         std::max({product.rows, product.columns, product.depth}) <= kLargestSide &&
         product.rows * product.columns * product.depth <= kMostTerms;
}

void MultiplyTiny(const Product& product, float* scratch) {
  const auto& [rows, columns, depth, a, b, accumulate, c] = product;
  const int64_t padded = RoundUp(columns, kPatchColumns);
  Matrix<float> factor = b;
  if (padded != columns || b.column_stride != 1) {
    factor = {scratch, padded};
    CopyMatrix(depth, columns, b, factor);
  }
  if (padded == columns) {
    Multiply(rows, columns, depth, a, factor, accumulate, c);
    return;
  }
  const Matrix<float> result = {scratch + depth * padded, padded};
  if (accumulate) CopyMatrix(rows, columns, c, result);
  Multiply(rows, columns, depth, a, factor, accumulate, result);
  CopyMatrix(rows, columns, result, c);
}

// oneDNN is fastest when it reads the rows of b where they lie. That needs contiguous rows, whose
// distance does not send them all to a few sets of the cache. Enough rows of a repay a copy.
bool GainsFromPanels(const Product& product) {
  constexpr int64_t kLeastRows = 32;
  constexpr int64_t kConflictingStride = 256;
  return product.rows >= kLeastRows && product.a.column_stride == 1 &&
         (product.b.column_stride != 1 || product.b.row_stride % kConflictingStride == 0);
}

absl::Status MultiplyByPanels(const Product& product, float* scratch) {
  const Matrix<float> panel = {scratch, kMatMulPanelColumns};
  const int64_t panel_rows = CeilDiv(product.depth, CeilDiv(product.depth, kMatMulPanelRows));
  for (int64_t row = 0; row < product.depth; row += panel_rows) {
    const int64_t rows = std::min(panel_rows, product.depth - row);
    for (int64_t column = 0; column < product.columns; column += kMatMulPanelColumns) {
      const int64_t columns = std::min(kMatMulPanelColumns, product.columns - column);
      CopyMatrix(rows, columns, product.b.From(row, column), panel);
      RETURN_IF_ERROR(
          MultiplyWithOneDnn({product.rows, columns, rows, product.a.From(0, row), panel,
                              product.accumulate || row > 0, product.c.From(0, column)}));
    }
  }
  return absl::OkStatus();
}

absl::Status MultiplyFloats(const Product& product, float* scratch) {
  if (IsTiny(product)) {
    MultiplyTiny(product, scratch);
    return absl::OkStatus();
  }
  return GainsFromPanels(product) ? MultiplyByPanels(product, scratch)
                                  : MultiplyWithOneDnn(product);
}

HWY_INLINE StoredMatrix MatrixAt(const proto::View& view, const KernelArguments& arguments,
                                 int64_t batch) {
  const int last = view.shape_size() - 1;
  const auto batches = absl::MakeConstSpan(view.shape()).first(last - 1);
  return StoredStart(view, arguments, view.strides(last - 1), view.strides(last))
      .Advanced(PositionOf(batch, batches, view.strides()));
}

void FillRows(const proto::View& row, int64_t rows, const proto::View& result,
              const KernelArguments& arguments) {
  const StoredMatrix source = StoredStart(row, arguments, 0, 1);
  const int64_t bytes = row.shape(0) * source.element_bytes();
  std::byte* const target = StoredStart(result, arguments, 0, 1).data;
  for (int64_t i = 0; i < rows; ++i) std::copy_n(source.data, bytes, target + i * bytes);
}

absl::Status RunMatMul(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& result = kernel.outputs(0);
  const int last = result.shape_size() - 1;
  const int64_t rows = result.shape(last - 1);
  const int64_t columns = result.shape(last);
  const int64_t depth = kernel.inputs(0).shape(last);
  const int64_t batches = NumElements(absl::MakeConstSpan(result.shape()).first(last - 1));
  const proto::View* const bias = ProductBias(kernel);
  if (bias != nullptr) FillRows(*bias, batches * rows, result, arguments);
  const bool accumulate = kernel.accumulate() || bias != nullptr;
  const proto::View* const given_factor = ProductFactor(kernel);
  const float factor = given_factor != nullptr ? *Start(*given_factor, arguments) : 1;
  auto* scratch = reinterpret_cast<float*>(arguments.scratch);
  for (int64_t batch = 0; batch < batches; ++batch) {
    const StoredMatrix a = MatrixAt(kernel.inputs(0), arguments, batch);
    const StoredMatrix b = MatrixAt(kernel.inputs(1), arguments, batch);
    const StoredMatrix c = StoredStart(result, arguments, columns, 1).From(batch * rows, 0);
    if (depth == 0) {
      if (!accumulate) std::fill_n(c.data, rows * columns * c.element_bytes(), std::byte{0});
    } else if (a.is_narrow() || b.is_narrow() || c.is_narrow() || factor != 1) {
      RETURN_IF_ERROR(MultiplyNarrow({rows, columns, depth, a, b, accumulate, c}, factor, scratch));
    } else {
      RETURN_IF_ERROR(MultiplyFloats(
          {rows, columns, depth, a.As<float>(), b.As<float>(), accumulate, c.As<float>()},
          scratch));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunMatMul);

Prepared PrepareMatMul(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunMatMul), kernel);
}

}  // namespace pipeshard::cpu
#endif
