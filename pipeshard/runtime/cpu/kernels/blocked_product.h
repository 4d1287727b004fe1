// Large matrix products, cut into blocks that suit the caches.
#pragma once

#include <optional>

#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/common/selection.h"

namespace pipeshard::cpu {

// Sets those rows of c to factor a b, summed over those terms, plus `addend` if that has data. It
// may be c, or repeat one row. No size is 0. The rows of c and of the addend are contiguous, and so
// are the rows or the columns of a and of b.
struct BlockedProduct {
  Selection rows;
  int64_t columns;
  Selection terms;
  StoredMatrix a;
  StoredMatrix b;
  float factor;
  Matrix<float> addend;
  Matrix<float> c;
  // Where they differ from a's. A row of c may repeat if c is the addend.
  std::optional<Selection> rows_of_c = {};
  std::optional<Selection> terms_of_b = {};
};

// `scratch` holds a panel of b, and after it a block of a unless that is row-major float32, the
// factor is 1 and the terms have no gaps.
void MultiplyInBlocks(const BlockedProduct& product, float* scratch);

}  // namespace pipeshard::cpu
