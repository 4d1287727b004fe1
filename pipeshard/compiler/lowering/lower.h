#pragma once

#include "pipeshard/compiler/partition/mesh_step.h"
#include "pipeshard/compiler/search/pipeline.h"

namespace pipeshard {

// Fills in the plan's inputs, state, meshes and programs, and the tables that they use.
// If the step does not fit in memory, the plan only serves to measure it, and may lack
// instructions.
void Lower(const Module& module, const Pipeline& pipeline, const PartitionedStep& partition,
           proto::Plan& plan);

}  // namespace pipeshard
