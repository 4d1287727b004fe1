#include "pipeshard/runtime/cpu/kernels/matrix.h"

#include <bit>
#include <type_traits>
#include <utility>

#include "pipeshard/runtime/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/matrix.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

void CopyRows(int64_t rows, int64_t columns, const Matrix<float>& source,
              const Matrix<float>& target) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = &source(row, 0);
    float* to = &target(row, 0);
    if (source.column_stride == 0) {
      ForEachVector(columns, [=, value = Splat(*from)](auto at) HWY_ATTR { at.Store(value, to); });
    } else {
      // The CPU's own prefetcher does not foresee the jumps between rows.
      constexpr int64_t kRowsAhead = 8;
      const float* ahead = &source(std::min(row + kRowsAhead, rows - 1), 0);
      ForEachVector(columns, [=](auto at) HWY_ATTR {
        __builtin_prefetch(ahead + at.first);
        at.Store(at.Load(from), to);
      });
    }
  }
}

// Transposes a square of kLanes rows. Each round moves the lowest bit of an element's column to the
// top of its row, and the lowest bit of its row to the top of its column.
HWY_INLINE void TransposeSquare(const float* source, int64_t source_stride, float* target,
                                int64_t target_stride) {
  std::array<Vector, kLanes> rows;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = Load(source + i * source_stride);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int round = 0; round < std::countr_zero(uint64_t{kLanes}); ++round) {
    const std::array<Vector, kLanes> before = rows;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      rows[i] = hn::ConcatEven(Floats(), before[2 * i + 1], before[2 * i]);
      rows[i + kLanes / 2] = hn::ConcatOdd(Floats(), before[2 * i + 1], before[2 * i]);
    }
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) Store(rows[i], target + i * target_stride);
}

// From contiguous columns to contiguous rows, of at least kLanes elements each. The last squares
// overlap their neighbours, so that all are whole.
void CopyColumnsToRows(int64_t rows, int64_t columns, const Matrix<float>& source,
                       const Matrix<float>& target) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const int64_t column = std::min(j, columns - kLanes);
    for (int64_t i = 0; i < rows; i += kLanes) {
      const int64_t row = std::min(i, rows - kLanes);
      TransposeSquare(&source(row, column), source.column_stride, &target(row, column),
                      target.row_stride);
    }
  }
}

// False if the strides do not suit vectors.
bool CopyWithVectors(int64_t rows, int64_t columns, const Matrix<float>& source,
                     const Matrix<float>& target) {
  if (target.column_stride != 1 || columns < kLanes) return false;
  if (source.column_stride <= 1) {
    CopyRows(rows, columns, source, target);
    return true;
  }
  if (source.row_stride != 1 || rows < kLanes) return false;
  CopyColumnsToRows(rows, columns, source, target);
  return true;
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(CopyWithVectors);

template <typename T>
void CopyMatrix(int64_t rows, int64_t columns, Matrix<T> source, Matrix<T> target) {
  if (target.column_stride != 1 && target.row_stride == 1) {
    std::swap(rows, columns);
    source = source.Transposed();
    target = target.Transposed();
  }
  if constexpr (std::is_same_v<T, float>) {
    if (HWY_DYNAMIC_DISPATCH(CopyWithVectors)(rows, columns, source, target)) return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    if (target.column_stride == 1 && source.column_stride == 1) {
      std::copy_n(&source(row, 0), columns, &target(row, 0));
    } else if (target.column_stride == 1 && source.column_stride == 0) {
      std::fill_n(&target(row, 0), columns, source(row, 0));
    } else {
      for (int64_t column = 0; column < columns; ++column)
        target(row, column) = source(row, column);
    }
  }
}

template void CopyMatrix(int64_t, int64_t, Matrix<float>, Matrix<float>);
template void CopyMatrix(int64_t, int64_t, Matrix<int64_t>, Matrix<int64_t>);
template void CopyMatrix(int64_t, int64_t, Matrix<uint8_t>, Matrix<uint8_t>);

}  // namespace pipeshard::cpu
#endif
