// Lets the launcher reorder a batch, so that microbatches and replicas get equally many live rows.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Marks the inputs from which the products' masks follow. If there are any, whatever asks for a
// row's number, as dropout does, gets it from a setting, so that no order changes a result. `split`
// is a training step whose batch has been split.
Module FreeOrderOfRows(Module split, int64_t batch);

}  // namespace pipeshard
