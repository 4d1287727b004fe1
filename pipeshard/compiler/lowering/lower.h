#pragma once

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/compiler/sharding/mesh_step.h"

namespace pipeshard {

// Fills in the plan's inputs, state, meshes and programs, and the tables that they use.
void Lower(const Module& module, const Pipeline& pipeline, const PartitionedStep& partition,
           proto::Plan& plan);

}  // namespace pipeshard
