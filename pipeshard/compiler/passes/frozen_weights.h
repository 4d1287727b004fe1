#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Keeps in bfloat16 the matrices that never change, and that the launch gives in that type. No
// result changes. With `first`, which has placed the state, it keeps those that this plan does.
Module KeepFrozenWeightsNarrow(Module step, const proto::Plan* first);

}  // namespace pipeshard
