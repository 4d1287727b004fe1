// Reverse-mode differentiation. Gradients are ordinary nodes of the same module.
#pragma once

#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// The gradient of the sum of `loss` for each of `variables`, which are sources; an invalid value
// where the loss does not depend on one, or only through integers or Detach. The module records a
// second derivative that cannot be taken as a mistake.
std::vector<Value> Differentiate(Value loss, const std::vector<Value>& variables);

// Drops the ops that only stop or replace gradients, for a module that needs no more gradients.
Module WithoutDetaching(const Module& module);

}  // namespace pipeshard
