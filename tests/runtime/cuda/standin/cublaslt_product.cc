#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/runtime/cuda/standin/cublaslt.h"

namespace pipeshard::standin {
namespace {

// E4M3 has no infinity, and one NaN of each sign.
float Float8Value(uint8_t code, bool is_e4m3) {
  const int fraction_bits = is_e4m3 ? 3 : 2;
  const int bias = is_e4m3 ? 7 : 15;
  const int exponent = (code & 0x7f) >> fraction_bits;
  const int fraction = code & ((1 << fraction_bits) - 1);
  const int digits = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
  float size = std::ldexp(static_cast<float>(digits), std::max(exponent, 1) - bias - fraction_bits);
  if (is_e4m3 && exponent == 15 && fraction == 7) size = NAN;
  if (!is_e4m3 && exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return code >= 0x80 ? -size : size;
}

float Read(const void* data, cudaDataType type, int64_t index) {
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
  if (type == CUDA_R_16BF) {
    return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[index]} << 16);
  }
  return Float8Value(static_cast<const uint8_t*>(data)[index], type == CUDA_R_8F_E4M3);
}

void Write(void* data, cudaDataType type, int64_t index, float value) {
  if (type == CUDA_R_32F) {
    static_cast<float*>(data)[index] = value;
    return;
  }
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  static_cast<uint16_t*>(data)[index] = std::isnan(value) ? 0x7fff : rounded >> 16;
}

// One matrix of a batch after its operation, without gaps.
std::vector<float> Unpacked(const LtMatrix& matrix, const void* data, int64_t batch,
                            bool transposes) {
  std::vector<float> values(matrix.rows * matrix.columns);
  for (int64_t column = 0; column < matrix.columns; ++column) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      values[transposes ? column + row * matrix.columns : row + column * matrix.rows] =
          Read(data, matrix.type, batch * matrix.batch_stride + column * matrix.leading + row);
    }
  }
  return values;
}

// Sums of float32 in runs, as a tiled kernel makes them.
void MultiplyColumn(const float* a, const float* b, int64_t depth, std::vector<float>& run,
                    std::vector<float>& sums) {
  constexpr int64_t kRun = 32;
  const auto rows = static_cast<int64_t>(sums.size());
  std::ranges::fill(sums, 0);
  for (int64_t first = 0; first < depth; first += kRun) {
    std::ranges::fill(run, 0);
    for (int64_t i = first; i < std::min(depth, first + kRun); ++i) {
      const float factor = b[i];
      for (int64_t row = 0; row < rows; ++row) run[row] += a[i * rows + row] * factor;
    }
    for (int64_t row = 0; row < rows; ++row) sums[row] += run[row];
  }
}

}  // namespace

void Multiply(const LtProduct& product, const LtOperands& operands) {
  const LtOperation& operation = product.operation;
  const LtMatrix& d = product.d;
  const float alpha = operands.alpha * (operation.a_scale != nullptr ? *operation.a_scale : 1);
  std::vector<float> run(d.rows);
  std::vector<float> sums(d.rows);
  for (int64_t batch = 0; batch < d.batches; ++batch) {
    const std::vector<float> a =
        Unpacked(product.a, operands.a, batch, operation.transpose_a == CUBLAS_OP_T);
    const std::vector<float> b =
        Unpacked(product.b, operands.b, batch, operation.transpose_b == CUBLAS_OP_T);
    for (int64_t column = 0; column < d.columns; ++column) {
      MultiplyColumn(a.data(), &b[column * product.depth()], product.depth(), run, sums);
      for (int64_t row = 0; row < d.rows; ++row) {
        const int64_t index = batch * d.batch_stride + column * d.leading + row;
        float value = alpha * sums[row];
        if (operands.beta != 0) value += operands.beta * Read(operands.c, d.type, index);
        if (product.has_bias()) value += Read(operation.bias, product.bias_type(), row);
        if (product.has_gelu()) {
          Write(operation.aux, d.type, column * operation.aux_leading + row, value);
          value *= (1 + std::tanh(0.7978846F * (value + 0.044715F * value * value * value))) / 2;
        }
        Write(operands.d, d.type, index, value);
      }
    }
  }
}

}  // namespace pipeshard::standin
