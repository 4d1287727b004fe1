// Matrix products of operands that are in the cache. Highway compiles this once for each target.
#if defined(PIPESHARD_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPESHARD_PRODUCT_INL_H
#undef PIPESHARD_PRODUCT_INL_H
#else
#define PIPESHARD_PRODUCT_INL_H
#endif

#include "pipeshard/runtime/cpu/kernels/matrix.h"
#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {

// The sums of a patch of the result stay in registers, of which AVX-512 has 32 and AVX2 has 16.
inline constexpr int kPatchRows = kLanes >= 16 ? 8 : 6;
inline constexpr int kPatchVectors = 2;
inline constexpr int64_t kPatchColumns = kPatchVectors * kLanes;

template <int kRows>
HWY_INLINE void MultiplyPatch(int64_t depth, Matrix<float> a, Matrix<float> b, bool accumulate,
                              Matrix<float> c) {
  std::array<std::array<Vector, kPatchVectors>, kRows> sums;
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kPatchVectors; ++i)
    sums[i / kPatchVectors][i % kPatchVectors] = Splat(0);
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vector factor = Splat(a(i, k));
#pragma GCC unroll 4
      for (int j = 0; j < kPatchVectors; ++j) {
        sums[i][j] = hn::MulAdd(factor, Load(&b(k, 0) + j * kLanes), sums[i][j]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kPatchVectors; ++j) {
      float* target = &c(i, 0) + j * kLanes;
      Store(accumulate ? hn::Add(Load(target), sums[i][j]) : sums[i][j], target);
    }
  }
}

// Sets c[rows,columns] to a[rows,depth] b[depth,columns], or adds that to it. The rows of b and c
// must be contiguous, and padded to a multiple of kPatchColumns.
template <int kRows = kPatchRows>
void Multiply(int64_t rows, int64_t columns, int64_t depth, Matrix<float> a, Matrix<float> b,
              bool accumulate, Matrix<float> c) {
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) {
    for (int64_t column = 0; column < columns; column += kPatchColumns) {
      MultiplyPatch<kRows>(depth, a.From(row, 0), b.From(0, column), accumulate,
                           c.From(row, column));
    }
  }
  if constexpr (kRows > 1) {
    if (row == rows) return;
    Multiply<(kRows > 4 ? 4 : kRows / 2)>(rows - row, columns, depth, a.From(row, 0), b, accumulate,
                                          c.From(row, 0));
  }
}

}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
