// Scales products where that is cheapest.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Where a product is only multiplied or divided by a constant, and its first factor is far smaller
// than its result, that factor is scaled instead. An adapter's last product can then add its base's
// result as it writes. `forward` has no gradients yet.
Module ScaleThinFactors(Module forward);

}  // namespace pipeshard
