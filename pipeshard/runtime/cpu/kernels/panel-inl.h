// Products with a packed block of the second factor. Highway compiles this once for each target.
#if defined(PIPESHARD_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPESHARD_PANEL_INL_H
#undef PIPESHARD_PANEL_INL_H
#else
#define PIPESHARD_PANEL_INL_H
#endif

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/lookahead.h"
#include "pipeshard/runtime/cpu/kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {

static_assert(kMatMulPanelColumns % kPatchColumns == 0);

// It stays in the second cache. It is stored as slivers of kPatchColumns columns, one after the
// other, so that a product reads all of it in order.
struct Panel {
  // The sliver that begins at a column.
  Matrix<float> Sliver(int64_t column) const { return {data + column * depth, kPatchColumns}; }
  int64_t WidthAt(int64_t column) const { return std::min(kPatchColumns, columns - column); }

  float* data;
  int64_t depth;
  int64_t columns;
};

// Fills the panel's rows from `first` on with the chosen ones of `source`.
inline void Pack(int64_t first, const Selection& chosen, const StoredMatrix& source,
                 const Panel& panel) {
  const int64_t rows = chosen.size();
  int64_t column = 0;
  if (source.is_narrow() && source.column_stride == 1) {
    HWY_ALIGN std::array<float, kMatMulPanelColumns> wide;
    for (int64_t row = 0; row < rows; ++row) {
      LoadMatrix(1, panel.columns, source.From(chosen[row], 0), {wide.data(), 0});
      Pack(first + row, 1, AsStored({wide.data(), 0}), panel);
    }
    return;
  }
  if (source.column_stride == 1) {
    constexpr int64_t kRowsAtOnce = 8;
    const Matrix<float> floats = source.As<float>();
    const int64_t whole = panel.columns - panel.columns % kPatchColumns;
    for (int64_t begin = 0; begin < rows; begin += kRowsAtOnce) {
      const int64_t end = std::min(rows, begin + kRowsAtOnce);
      for (column = 0; column < whole; column += kPatchColumns) {
        float* to = &panel.Sliver(column)(first + begin, 0);
        for (int64_t row = begin; row < end; ++row) {
          const float* const from = &floats(chosen[row], 0) + column;
#pragma GCC unroll 4
          for (int j = 0; j < kPatchVectors; ++j, to += kLanes) Store(Load(from + j * kLanes), to);
        }
      }
    }
  }
  for (; column < panel.columns; column += kPatchColumns) {
    for (const auto& [to, from, count] : chosen.Runs()) {
      LoadMatrix(count, panel.WidthAt(column), source.From(from, column),
                 panel.Sliver(column).From(first + to, 0));
    }
  }
}

// Uses the first kVectors vectors of each sliver, whatever its width.
template <int kRows, int kVectors, typename Factor>
HWY_NOINLINE void MultiplySlivers(const Factor& a, const Panel& b, const Destination& to,
                                  Lookahead& shared_ahead) {
  Lookahead ahead = shared_ahead;  // A copy can stay in registers.
  const StripRows<kRows> rows(to);
  for (int64_t column = 0; column < b.columns; column += kPatchColumns) {
    const int64_t last = column + kVectors * kLanes - 1;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      __builtin_prefetch(rows.sums[i] + last, 1);
      if (kPatchColumns > kMatMulPadding) __builtin_prefetch(rows.sums[i] + column, 1);
      __builtin_prefetch(rows.addends[i] + last);
    }
    MultiplyPatch<kRows, kVectors>(b.depth, a, b.Sliver(column), rows, column, ahead);
  }
  shared_ahead = ahead;
}

template <int kRows, typename Factor>
HWY_INLINE void MultiplyStrip(const Factor& a, const Panel& b, const Destination& to,
                              Lookahead& ahead) {
  const int64_t rest = b.columns % kPatchColumns;
  const int64_t whole = b.columns - rest;
  if (whole > 0) MultiplySlivers<kRows, kPatchVectors>(a, {b.data, b.depth, whole}, to, ahead);
  if (rest == 0) return;
  const Panel last = {b.Sliver(whole).data, b.depth, rest};
  const Destination edge = to.From(0, whole);
  if (rest == kLanes) return MultiplySlivers<kRows, 1>(a, last, edge, ahead);
  HWY_ALIGN std::array<float, kRows* kPatchColumns> spare = {};
  const Matrix<float> patch = {spare.data(), kPatchColumns};
  MultiplySlivers<kRows, kPatchVectors>(a, last, {{}, patch}, ahead);
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = edge.RowOf(i);
    ForEachVector(rest, [&](auto at) HWY_ATTR {
      const Vector addend = edge.addend.data != nullptr ? at.Load(&edge.addend(row, 0)) : Splat(0);
      at.Store(hn::Add(at.Load(&patch(i, 0)), addend), &edge.sum(row, 0));
    });
  }
}

// Multiplies a[rows,b.depth] by the panel. Meanwhile it fetches `sooner`, and then `later`.
template <int kRows = kPatchRows, typename Factor>
void MultiplyPanel(int64_t rows, const Factor& a, const Panel& b, const Destination& to,
                   Lookahead& sooner, Lookahead& later) {
  int64_t row = 0;
  for (; TakesStrip(kRows, rows - row); row += kRows) {
    MultiplyStrip<kRows>(a.FromRow(row), b, to.From(row, 0), sooner.is_done() ? later : sooner);
  }
  if constexpr (kRows > 1) {
    if (row == rows) return;
    MultiplyPanel<FewerRows(kRows)>(rows - row, a.FromRow(row), b, to.From(row, 0), sooner, later);
  }
}

}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
