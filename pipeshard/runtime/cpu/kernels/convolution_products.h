// Convolutions of float32, and their gradients, as matrix products.
#pragma once

#include "pipeshard/runtime/cpu/kernels/common/families.h"

namespace pipeshard::cpu {

// No operand may be empty.
Prepared PrepareConvolutionProducts(const proto::Kernel& kernel);

}  // namespace pipeshard::cpu
