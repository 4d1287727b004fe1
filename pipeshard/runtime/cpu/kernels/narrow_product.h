// Matrix products whose result may be stored as bfloat16.
#pragma once

#include "absl/status/status.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/common/selection.h"

namespace pipeshard::cpu {

// Sets those rows of c to factor a b, summed over those terms, or adds that to them. Otherwise as a
// BlockedProduct.
struct StoredProduct {
  Selection rows;
  int64_t columns;
  Selection terms;
  StoredMatrix a;
  StoredMatrix b;
  float factor;
  bool accumulate;
  StoredMatrix c;
};

// Whether oneDNN multiplies it with the processor's bfloat16 instructions. Then it may have no
// gaps.
bool UsesBFloat16Products(const StoredProduct& product);

// Sums in float32 over all terms, so a bfloat16 result is rounded once.
absl::Status MultiplyNarrow(const StoredProduct& product, float* scratch);

}  // namespace pipeshard::cpu
