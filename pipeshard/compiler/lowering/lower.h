#pragma once

#include "pipeshard/compiler/lowering/stage_code.h"

namespace pipeshard {

// Fills in the plan's inputs, state, meshes and programs, and the tables that they use.
void Lower(const PlacedStep& step, proto::Plan& plan);

}  // namespace pipeshard
