// The op that makes the 8-bit operands of products.
#pragma once

#include <memory>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// x, scalar scale -> x * scale, and the largest magnitude in x, its amax, as a scalar.
struct Quantizing {};

std::shared_ptr<const Op> QuantizeOp();

inline bool IsQuantizing(const Node& node) { return node.As<Quantizing>() != nullptr; }

}  // namespace pipeshard
