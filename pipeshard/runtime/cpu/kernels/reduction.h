// The arithmetic of collectives, on host memory. Addresses need no alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pipeshard/base/dtype.h"
#include "pipeshard/base/reduce_op.h"

namespace pipeshard {

// True for float32, float64, bf16, fp16, the signed integers, uint8 and bool. The functions below
// take no other.
bool IsReducible(DType dtype);

// result[i] = op(first[i], second[i]), rounded to nearest even; kAverage sums. `result` may be
// either operand, but must not otherwise overlap one.
void ReduceElements(DType dtype, ReduceOp op, const std::byte* first, const std::byte* second,
                    std::byte* result, int64_t count);

// Divides in place by a positive number. Integers round toward zero.
void DivideElements(DType dtype, std::byte* values, int64_t count, int divisor);

}  // namespace pipeshard
