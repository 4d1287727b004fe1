// Exporters write attention, norms and GELU as many small ops. This pass makes them whole again.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// The results stay the same up to rounding, with one exception: a query that sees no key gives
// zeros, also where the pieces gave NaN. Nodes that nothing needs are dropped.
Module Rebuild(const Module& module);

}  // namespace pipeshard
