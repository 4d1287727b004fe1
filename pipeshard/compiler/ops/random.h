#pragma once

#include <string>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// A weight's first value, which follows from the seed and its name.
Value Draw(Module& module, const std::string& name, const Shape& shape, Initializer initializer);

// Drawn anew in each step, as a dropout's choices are: from 0 up to 1, and from the standard normal
// distribution.
Value UniformNoise(Module& module, const Shape& shape);
Value NormalNoise(Module& module, const Shape& shape);

}  // namespace pipeshard
