// The kernels that an op lowers to by itself, so that the cost model can price it.
#pragma once

#include <vector>

#include "pipeshard/compiler/ir/op.h"

namespace pipeshard {

// For whole, dense operands, each in a slot of its own. The op is no source and is not pointwise.
// With `accumulates`, it adds to its result if it can.
std::vector<proto::Kernel> KernelsOf(const Op& op, const OpTypes& types, bool accumulates);

}  // namespace pipeshard
