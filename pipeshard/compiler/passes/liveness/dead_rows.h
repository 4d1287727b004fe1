// Leaves out the work on rows that cannot matter, such as padding and tokens without a label.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Gives each product a mask of its live rows, where the graph proves that the others reach no
// output and no update. Their gradients are then zeros, so the backward pass skips them too.
// `forward` has no gradients yet, and its attention has been prepared.
Module SkipDeadRows(Module forward, int64_t batch);

}  // namespace pipeshard
