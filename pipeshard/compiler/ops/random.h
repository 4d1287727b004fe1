#pragma once

#include <string>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// A weight's first value, which follows from the seed and its name.
Value Draw(Module& module, const std::string& name, const Shape& shape, Initializer initializer);

}  // namespace pipeshard
