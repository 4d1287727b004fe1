// Reverse-mode differentiation. Gradients are ordinary nodes of the same module.
#pragma once

#include <vector>

#include "pipeshard/compiler/module.h"

namespace pipeshard {

// The gradient of the sum of `loss` for each of `variables`, which are sources; an invalid value
// where the loss does not depend on one.
std::vector<Value> Differentiate(Value loss, const std::vector<Value>& variables);

}  // namespace pipeshard
