// Matrix products of operands that are in the cache. Highway compiles this once for each target.
#if defined(PIPESHARD_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPESHARD_PRODUCT_INL_H
#undef PIPESHARD_PRODUCT_INL_H
#else
#define PIPESHARD_PRODUCT_INL_H
#endif

#include <type_traits>

#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {

// The sums of a patch of the result stay in registers, of which AVX-512 has 32 and AVX2 has 16.
inline constexpr int kPatchRows = kLanes >= 16 ? 8 : 6;
inline constexpr int kPatchVectors = 2;
inline constexpr int64_t kPatchColumns = kPatchVectors * kLanes;

// A first factor has element (i, k) at Row(i) + Column(k). This one has strides.
struct StridedFactor {
  const float* Row(int64_t i) const { return matrix.data + i * matrix.row_stride; }
  int64_t Column(int64_t k) const { return k * matrix.column_stride; }

  Matrix<float> matrix;
};

// A product tells its `ahead` whenever it has done this many steps along the depth.
inline constexpr int64_t kStepsPerFetch = kLanes >= 16 ? 8 : 16;
struct FetchNothing {
  void FetchLine() {}
};

// What a product's result is added to, if it has data, and where the sum goes.
struct Destination {
  int64_t RowOf(int64_t i) const { return rows != nullptr ? rows[i] : i; }
  Destination From(int64_t row, int64_t column) const {
    const int64_t first = rows != nullptr ? 0 : row;
    return {{addend.data != nullptr ? &addend(first, column) : nullptr, addend.row_stride},
            {&sum(first, column), sum.row_stride},
            rows != nullptr ? rows + row : nullptr};
  }

  Matrix<float> addend;
  Matrix<float> sum;
  const int64_t* rows = nullptr;  // Of both, unless they are the first. One may get several sums.
};

// The starts of a destination's first rows, found once for all patches of a strip.
template <int kRows>
struct StripRows {
  explicit StripRows(const Destination& to) : adds(to.addend.data != nullptr) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      sums[i] = &to.sum(to.RowOf(i), 0);
      addends[i] = adds ? &to.addend(to.RowOf(i), 0) : sums[i];
    }
  }

  bool adds;
  std::array<float*, kRows> sums;
  std::array<const float*, kRows> addends;
};

// Puts a b into kRows rows of kVectors vectors, from column `left` on.
template <int kRows, int kVectors = kPatchVectors, typename Factor, typename Ahead>
HWY_INLINE void MultiplyPatch(int64_t depth, const Factor& a, Matrix<float> b,
                              const StripRows<kRows>& to, int64_t left, Ahead& ahead) {
  std::array<const float*, kRows> rows;
  std::array<std::array<Vector, kVectors>, kRows> sums;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    rows[i] = a.Row(i);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Splat(0);
  }
  const auto step = [&](int64_t k) HWY_ATTR __attribute__((always_inline)) {
    const int64_t column = a.Column(k);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vector factor = Splat(rows[i][column]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = hn::MulAdd(factor, Load(&b(k, 0) + j * kLanes), sums[i][j]);
      }
    }
  };
  int64_t k = 0;
  if constexpr (!std::is_same_v<Ahead, FetchNothing>) {
    for (; k + kStepsPerFetch <= depth; k += kStepsPerFetch) {
      ahead.FetchLine();
      // Unrolled, it is no faster, and GCC may run out of registers.
#pragma GCC unroll 1
      for (int i = 0; i < kStepsPerFetch; ++i) step(k + i);
    }
  }
#pragma GCC unroll 2
  for (; k < depth; ++k) step(k);
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      if (to.adds) sums[i][j] = hn::Add(sums[i][j], Load(to.addends[i] + left + j * kLanes));
      Store(sums[i][j], to.sums[i] + left + j * kLanes);
    }
  }
}

// After as many strips of `rows` rows as fit, the next try has this many.
constexpr int FewerRows(int rows) { return rows > 4 ? 4 : rows / 2; }
// Two strips of 4 rows are faster than one of 6 and one of 2, whose sums wait for each other.
constexpr bool TakesStrip(int rows, int64_t left) {
  return left >= rows && (rows != 6 || left != 8);
}

// Sets c[rows,columns] to a[rows,depth] b[depth,columns], or adds that to it. The rows of b and c
// must be contiguous, and padded to a multiple of kPatchColumns.
template <int kRows = kPatchRows>
void Multiply(int64_t rows, int64_t columns, int64_t depth, Matrix<float> a, Matrix<float> b,
              bool accumulate, Matrix<float> c) {
  FetchNothing ahead;
  int64_t row = 0;
  for (; TakesStrip(kRows, rows - row); row += kRows) {
    const StripRows<kRows> to({accumulate ? c.From(row, 0) : Matrix<float>{}, c.From(row, 0)});
    for (int64_t column = 0; column < columns; column += kPatchColumns)
      MultiplyPatch<kRows>(depth, StridedFactor{a.From(row, 0)}, b.From(0, column), to, column,
                           ahead);
  }
  if constexpr (kRows > 1) {
    if (row == rows) return;
    Multiply<FewerRows(kRows)>(rows - row, columns, depth, a.From(row, 0), b, accumulate,
                               c.From(row, 0));
  }
}

}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
