// Large matrix products, cut into blocks that suit the caches.
#pragma once

#include "pipeshard/runtime/cpu/kernels/common/matrix.h"

namespace pipeshard::cpu {

// Sets c[rows,columns] to factor a[rows,depth] b[depth,columns], plus `addend` if that has data. It
// may be c, or repeat one row. No size is 0. The rows of c and of the addend are contiguous, and so
// are the rows or the columns of a and of b.
struct BlockedProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  StoredMatrix a;
  StoredMatrix b;
  float factor;
  Matrix<float> addend;
  Matrix<float> c;
};

// `scratch` holds a panel of b, and after it a block of a unless that is row-major float32 and the
// factor is 1.
void MultiplyInBlocks(const BlockedProduct& product, float* scratch);

}  // namespace pipeshard::cpu
