// Matrix products of which some operand is stored in fewer than 32 bits, or that have a factor.
#pragma once

#include "pipeshard/runtime/cpu/kernels/onednn.h"

namespace pipeshard::cpu {

using StoredProduct = ProductOf<StoredMatrix, StoredMatrix>;

// Sums in float32 over the whole depth, so a bfloat16 result is rounded once. The factor
// multiplies the product, and not what it is added to.
absl::Status MultiplyNarrow(const StoredProduct& product, float factor, float* scratch);

}  // namespace pipeshard::cpu
