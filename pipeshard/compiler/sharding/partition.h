#pragma once

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/compiler/sharding/mesh_step.h"

namespace pipeshard {

// Writes each mesh's share of the step. `search` made the pipeline's shardings.
PartitionedStep Partition(const Module& module, const Chain& chain, const Pipeline& pipeline,
                          const ShardingSearch& search);

}  // namespace pipeshard
