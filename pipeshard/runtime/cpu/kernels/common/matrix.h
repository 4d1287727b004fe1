// Matrices with any strides.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pipeshard/base/bfloat16.h"
#include "pipeshard/base/dtype.h"
#include "pipeshard/base/float8.h"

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

// A matrix of float32 or bfloat16, or of 8-bit floats if it is only read.
struct StoredMatrix {
  template <typename T>
  Matrix<T> As() const {
    return {reinterpret_cast<T*>(data), row_stride, column_stride};
  }
  StoredMatrix Advanced(int64_t elements) const {
    return {data + elements * element_bytes(), row_stride, column_stride, dtype};
  }
  StoredMatrix From(int64_t row, int64_t column) const {
    return Advanced(row * row_stride + column * column_stride);
  }
  StoredMatrix Transposed() const { return {data, column_stride, row_stride, dtype}; }
  bool is_narrow() const { return dtype != DType::kFloat32; }
  int64_t element_bytes() const { return !is_narrow() ? 4 : (dtype == DType::kBFloat16 ? 2 : 1); }

  std::byte* data = nullptr;
  int64_t row_stride = 0;  // In elements.
  int64_t column_stride = 1;
  DType dtype = DType::kFloat32;
};

inline StoredMatrix AsStored(Matrix<float> matrix) {
  return {reinterpret_cast<std::byte*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

// The matrices must not overlap. Both hold float, int64_t or uint8_t; or one holds float and the
// other BFloat16 or a Float8.
template <typename From, typename To = From>
void CopyMatrix(int64_t rows, int64_t columns, Matrix<From> source, Matrix<To> target);

// The same for one contiguous row, with less to do for each call.
void ConvertRow(const BFloat16* source, int64_t count, float* target);
void ConvertRow(const float* source, int64_t count, BFloat16* target);

inline void LoadMatrix(int64_t rows, int64_t columns, StoredMatrix source, Matrix<float> target) {
  switch (source.dtype) {
    case DType::kBFloat16:
      return CopyMatrix(rows, columns, source.As<BFloat16>(), target);
    case DType::kFloat8E4M3:
      return CopyMatrix(rows, columns, source.As<Float8E4M3>(), target);
    case DType::kFloat8E5M2:
      return CopyMatrix(rows, columns, source.As<Float8E5M2>(), target);
    default:
      return CopyMatrix(rows, columns, source.As<float>(), target);
  }
}

inline void StoreMatrix(int64_t rows, int64_t columns, Matrix<float> source, StoredMatrix target) {
  if (target.is_narrow()) return CopyMatrix(rows, columns, source, target.As<BFloat16>());
  CopyMatrix(rows, columns, source, target.As<float>());
}

}  // namespace pipeshard::cpu
