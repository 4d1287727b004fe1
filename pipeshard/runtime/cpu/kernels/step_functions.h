// The functions of an elementwise program, each over a block of contiguous elements.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard::cpu {

// Operands past the function's own are ignored. The result may be the very memory of an operand of
// its type.
using StepFunction = void (*)(const std::byte* first, const std::byte* second,
                              const std::byte* third, std::byte* result, int64_t count);

// For any function that has operands, with types that FunctionAccepts.
StepFunction FindStepFunction(proto::Function function, proto::ElementType first_operand,
                              proto::ElementType result);

// A version that reads just one element of the operand with the given index, and uses it for all
// others. Null if there is none; the commonest functions have one.
StepFunction FindStepFunctionWithScalar(proto::Function function, proto::ElementType result,
                                        int operand);

}  // namespace pipeshard::cpu
