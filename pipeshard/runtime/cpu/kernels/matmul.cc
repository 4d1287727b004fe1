// Matrix products: chooses a routine for each by its sizes and types.
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/runtime/cpu/kernels/blocked_product.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"
#include "pipeshard/runtime/cpu/kernels/common/tiling.h"
#include "pipeshard/runtime/cpu/kernels/narrow_product.h"
#include "pipeshard/runtime/cpu/kernels/onednn.h"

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

// Whether there are too few rows to repay packing b, or too few columns to fill a vector.
bool IsThin(const Product& product) {
  constexpr int64_t kLeastRows = 48;
  return product.rows < kLeastRows || product.columns < kLanes;
}

HWY_INLINE StoredMatrix MatrixAt(const proto::View& view, const KernelArguments& arguments,
                                 int64_t batch) {
  const int last = view.shape_size() - 1;
  const auto batches = absl::MakeConstSpan(view.shape()).first(last - 1);
  return StoredStart(view, arguments, view.strides(last - 1), view.strides(last))
      .Advanced(PositionOf(batch, batches, view.strides()));
}

// A bias without data adds nothing.
absl::Status MultiplyMatrices(StoredProduct product, float factor, StoredMatrix bias,
                              float* scratch) {
  auto& [rows, columns, depth, a, b, accumulate, c] = product;
  const bool is_plain = !a.is_narrow() && !b.is_narrow() && !c.is_narrow() && factor == 1;
  Product floats = {rows, columns, depth, a.As<float>(), b.As<float>(), accumulate, c.As<float>()};
  if (is_plain && depth > 0 && !IsTiny(floats) && !IsThin(floats)) {
    const Matrix<float> addend = accumulate ? floats.c : bias.As<float>();
    MultiplyInBlocks({rows, columns, depth, a, b, factor, addend, floats.c}, scratch);
    return absl::OkStatus();
  }
  const int64_t row_bytes = columns * c.element_bytes();
  if (bias.data != nullptr) {
    for (int64_t i = 0; i < rows; ++i) std::copy_n(bias.data, row_bytes, c.From(i, 0).data);
    floats.accumulate = accumulate = true;
  }
  if (depth == 0) {
    if (!accumulate) std::fill_n(c.data, rows * row_bytes, std::byte{0});
    return absl::OkStatus();
  }
  if (!is_plain) return MultiplyNarrow(product, factor, scratch);
  if (!IsTiny(floats)) return MultiplyWithOneDnn(floats);
  MultiplyTiny(floats, scratch);
  return absl::OkStatus();
}

// c = addend + bias, where a bias without data adds nothing.
void FillWithTerms(int64_t rows, int64_t columns, StoredMatrix addend, StoredMatrix bias,
                   StoredMatrix c, float* scratch) {
  const Matrix<float> shifts = {scratch, 0};
  const Matrix<float> sums = {scratch + kStagingBlock, 0};
  for (int64_t column = 0; column < columns; column += kStagingBlock) {
    const int64_t count = std::min(kStagingBlock, columns - column);
    if (bias.data != nullptr) LoadMatrix(1, count, bias.From(0, column), shifts);
    for (int64_t row = 0; row < rows; ++row) {
      LoadMatrix(1, count, addend.From(row, column), sums);
      for (int64_t i = 0; bias.data != nullptr && i < count; ++i) sums(0, i) += shifts(0, i);
      StoreMatrix(1, count, sums, c.From(row, column));
    }
  }
}

absl::Status RunMatMul(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& result = kernel.outputs(0);
  const int last = result.shape_size() - 1;
  const int64_t rows = result.shape(last - 1);
  const int64_t columns = result.shape(last);
  const int64_t depth = kernel.inputs(0).shape(last);
  const int64_t batches = NumElements(absl::MakeConstSpan(result.shape()).first(last - 1));
  const proto::View* const given_bias = ProductBias(kernel);
  const StoredMatrix bias =
      given_bias != nullptr ? StoredStart(*given_bias, arguments, 0, 1) : StoredMatrix{};
  const proto::View* const addend = ProductAddend(kernel);
  const proto::View* const given_factor = ProductFactor(kernel);
  const float factor = given_factor != nullptr ? *Start(*given_factor, arguments) : 1;
  auto* scratch = reinterpret_cast<float*>(arguments.scratch);
  for (int64_t batch = 0; batch < batches; ++batch) {
    const StoredMatrix a = MatrixAt(kernel.inputs(0), arguments, batch);
    const StoredMatrix b = MatrixAt(kernel.inputs(1), arguments, batch);
    const auto rows_of = [&](const proto::View& view) {
      return StoredStart(view, arguments, RowStride(view), 1).From(batch * rows, 0);
    };
    const StoredMatrix c = rows_of(result);
    if (addend != nullptr) FillWithTerms(rows, columns, rows_of(*addend), bias, c, scratch);
    RETURN_IF_ERROR(
        MultiplyMatrices({rows, columns, depth, a, b, kernel.accumulate() || addend != nullptr, c},
                         factor, addend != nullptr ? StoredMatrix{} : bias, scratch));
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
