// Lets the launcher reorder a batch, so that microbatches and replicas get equally many live rows.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Marks the inputs from which the products' masks follow, unless the step depends on where a row
// lies in the batch. Only which random numbers a row meets may. `split` is a training step whose
// batch has been split.
void MarkInputsThatShowWork(Module& split);

}  // namespace pipeshard
