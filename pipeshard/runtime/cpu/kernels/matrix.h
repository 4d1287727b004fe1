// Matrices with any strides.
#pragma once

#include <cstdint>

namespace pipeshard::cpu {

// Where a matrix's elements lie. Its size is passed beside it.
template <typename T>
struct Matrix {
  T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  // The part whose first element is the given one.
  Matrix From(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix Transposed() const { return {data, column_stride, row_stride}; }

  T* data = nullptr;
  int64_t row_stride = 0;  // In elements.
  int64_t column_stride = 1;
};

// The matrices must not overlap. T is float, int64_t or uint8_t.
template <typename T>
void CopyMatrix(int64_t rows, int64_t columns, Matrix<T> source, Matrix<T> target);

}  // namespace pipeshard::cpu
