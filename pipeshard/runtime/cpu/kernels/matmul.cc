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
bool IsThin(const StoredProduct& product, int64_t all_rows) {
  constexpr int64_t kLeastRows = 48;
  return all_rows < kLeastRows || product.columns < kLanes;
}

HWY_INLINE StoredMatrix MatrixAt(const proto::View& view, const KernelArguments& arguments,
                                 int64_t batch) {
  const int last = view.shape_size() - 1;
  const auto batches = absl::MakeConstSpan(view.shape()).first(last - 1);
  return StoredStart(view, arguments, view.strides(last - 1), view.strides(last))
      .Advanced(PositionOf(batch, batches, view.strides()));
}

// What is added to a product. Either may be without data.
struct Addends {
  StoredMatrix matrix;
  StoredMatrix bias;
};

// Sets rows of c to the sum of the addends, or to zeros.
void FillRows(int64_t begin, int64_t end, int64_t columns, const Addends& addends, StoredMatrix c,
              float* scratch) {
  const auto& [matrix, bias] = addends;
  const int64_t row_bytes = columns * c.element_bytes();
  if (matrix.data == nullptr || bias.data == nullptr) {
    const StoredMatrix& only = matrix.data != nullptr ? matrix : bias;
    for (int64_t row = begin; row < end; ++row) {
      only.data != nullptr ? std::copy_n(only.From(row, 0).data, row_bytes, c.From(row, 0).data)
                           : std::fill_n(c.From(row, 0).data, row_bytes, std::byte{0});
    }
    return;
  }
  const Matrix<float> shifts = {scratch, 0};
  const Matrix<float> sums = {scratch + kStagingBlock, 0};
  for (int64_t column = 0; column < columns; column += kStagingBlock) {
    const int64_t count = std::min(kStagingBlock, columns - column);
    LoadMatrix(1, count, bias.From(0, column), shifts);
    for (int64_t row = begin; row < end; ++row) {
      LoadMatrix(1, count, matrix.From(row, column), sums);
      ForEachVector(count, [&](auto at) HWY_ATTR {
        at.Store(hn::Add(at.Load(sums.data), at.Load(shifts.data)), sums.data);
      });
      StoreMatrix(1, count, sums, c.From(row, column));
    }
  }
}

bool IsPlain(const StoredProduct& product) {
  return !product.a.is_narrow() && !product.b.is_narrow() && !product.c.is_narrow() &&
         product.factor == 1;
}

Product AsFloats(const StoredProduct& product) {
  const auto& [rows, columns, terms, a, b, factor, accumulate, c] = product;
  return {rows.size(),   columns,    terms.size(), a.As<float>(),
          b.As<float>(), accumulate, c.As<float>()};
}

absl::Status MultiplyWithoutGaps(const StoredProduct& product, float* scratch) {
  if (!IsPlain(product)) return MultiplyNarrow(product, scratch);
  if (!IsTiny(AsFloats(product))) return MultiplyWithOneDnn(AsFloats(product));
  MultiplyTiny(AsFloats(product), scratch);
  return absl::OkStatus();
}

// For the routines that take no gaps. A short gap costs less to multiply than a further call.
absl::Status MultiplyInSpans(const StoredProduct& product, float* scratch) {
  constexpr int64_t kLeastGap = 32;
  const bool cuts_terms = product.terms.has_gaps();
  const Selection& chosen = cuts_terms ? product.terms : product.rows;
  StoredProduct span = product;
  for (int64_t place = 0; place < chosen.size();) {
    const int64_t first = chosen[place];
    do {
      place += chosen.RunAt(place);
    } while (place < chosen.size() && chosen[place] - chosen[place - 1] <= kLeastGap);
    (cuts_terms ? span.terms : span.rows) = chosen[place - 1] + 1 - first;
    span.a = cuts_terms ? product.a.From(0, first) : product.a.From(first, 0);
    span.b = product.b.From(cuts_terms ? first : 0, 0);
    span.c = product.c.From(cuts_terms ? 0 : first, 0);
    RETURN_IF_ERROR(MultiplyWithoutGaps(span, scratch));
    span.accumulate |= cuts_terms;
  }
  return absl::OkStatus();
}

// c has `all_rows`, and those that the product leaves out get only the addends.
absl::Status MultiplyMatrices(StoredProduct product, int64_t all_rows, const Addends& addends,
                              float* scratch) {
  const auto fill = [&](int64_t begin, int64_t end) HWY_ATTR {
    if (!product.accumulate) FillRows(begin, end, product.columns, addends, product.c, scratch);
  };
  if (product.rows.size() == 0 || product.terms.size() == 0) {
    fill(0, all_rows);
    return absl::OkStatus();
  }
  const bool has_gaps = product.rows.has_gaps() || product.terms.has_gaps();
  const bool is_small = (IsTiny(AsFloats(product)) && !has_gaps) || IsThin(product, all_rows);
  const bool takes_spans = IsPlain(product) ? is_small : UsesBFloat16Products(product);
  const int added = (addends.matrix.data != nullptr) + (addends.bias.data != nullptr);
  const bool adds_as_it_goes = !takes_spans && !product.c.is_narrow();
  if (added > (adds_as_it_goes ? 1 : 0)) {
    fill(0, all_rows);
    product.accumulate = true;
  }
  int64_t end = 0;
  for (const Selection::Run& run : product.rows.Runs())
    fill(std::exchange(end, run.first + run.count), run.first);
  fill(end, all_rows);
  if (takes_spans) return MultiplyInSpans(product, scratch);
  if (!adds_as_it_goes) return MultiplyNarrow(product, scratch);
  const auto& [rows, columns, terms, a, b, factor, accumulate, c] = product;
  const StoredMatrix& given = addends.matrix.data != nullptr ? addends.matrix : addends.bias;
  MultiplyInBlocks(
      {rows, columns, terms, a, b, factor, (accumulate ? c : given).As<float>(), c.As<float>()},
      scratch);
  return absl::OkStatus();
}

absl::Status RunMatMul(const proto::Kernel& kernel, const KernelArguments& arguments) {
  const proto::View& result = kernel.outputs(0);
  const int last = result.shape_size() - 1;
  const int64_t rows = result.shape(last - 1);
  const int64_t batches = NumElements(absl::MakeConstSpan(result.shape()).first(last - 1));
  const proto::View* const bias = ProductBias(kernel);
  const proto::View* const addend = ProductAddend(kernel);
  const proto::View* const factor = ProductFactor(kernel);
  StoredProduct product = {.rows = rows,
                           .columns = result.shape(last),
                           .terms = kernel.inputs(0).shape(last),
                           .factor = factor != nullptr ? *Start(*factor, arguments) : 1,
                           .accumulate = kernel.accumulate()};
  if (const proto::View* live = ProductLive(kernel)) {
    (kernel.matmul().skips() == proto::MatMul::ROWS ? product.rows : product.terms) =
        Selection::Where(Start<uint8_t>(*live, arguments), live->shape(0),
                         reinterpret_cast<int64_t*>(arguments.scratch));
  }
  auto* scratch = reinterpret_cast<float*>(arguments.scratch + SelectionBytes(kernel));
  for (int64_t batch = 0; batch < batches; ++batch) {
    const auto rows_of = [&](const proto::View& view) {
      return StoredStart(view, arguments, RowStride(view), 1).From(batch * rows, 0);
    };
    product.a = MatrixAt(kernel.inputs(0), arguments, batch);
    product.b = MatrixAt(kernel.inputs(1), arguments, batch);
    product.c = rows_of(result);
    const Addends addends = {
        addend != nullptr ? rows_of(*addend) : StoredMatrix{},
        bias != nullptr ? StoredStart(*bias, arguments, 0, 1) : StoredMatrix{}};
    RETURN_IF_ERROR(MultiplyMatrices(product, rows, addends, scratch));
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
