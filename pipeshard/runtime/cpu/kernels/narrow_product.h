// Matrix products of which some operand is stored as bfloat16.
#pragma once

#include "pipeshard/runtime/cpu/kernels/onednn.h"

namespace pipeshard::cpu {

using StoredProduct = ProductOf<StoredMatrix, StoredMatrix>;

// Sums in float32 over the whole depth, so a bfloat16 result is rounded once.
absl::Status MultiplyNarrow(const StoredProduct& product, float* scratch);

}  // namespace pipeshard::cpu
