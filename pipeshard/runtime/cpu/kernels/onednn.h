// All that the kernels take from oneDNN.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"

namespace pipeshard::cpu {

// c[rows,columns] = a[rows,depth] b[depth,columns], or c plus that. No size is 0. The rows of c are
// contiguous, and so are the rows or the columns of each factor.
template <typename Factor, typename Result>
struct ProductOf {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Factor a;
  Factor b;
  bool accumulate;
  Result c;
};
using Product = ProductOf<Matrix<float>, Matrix<float>>;

// oneDNN generates code when it first meets a kind of product, and may take a buffer from malloc
// for the length of a call.
absl::Status MultiplyWithOneDnn(const Product& product);

// Whether this CPU has instructions that multiply bfloat16. The product below needs them.
bool HasBFloat16Products();
absl::Status MultiplyBFloat16WithOneDnn(const ProductOf<Matrix<BFloat16>, Matrix<float>>& product);

}  // namespace pipeshard::cpu
