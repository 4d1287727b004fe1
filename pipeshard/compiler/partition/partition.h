#pragma once

#include "pipeshard/compiler/partition/mesh_step.h"
#include "pipeshard/compiler/search/pipeline.h"

namespace pipeshard {

// Writes each mesh's share of the step. `search` made the pipeline's shardings.
PartitionedStep Partition(const Module& module, const Chain& chain, const Pipeline& pipeline,
                          const ShardingSearch& search);

}  // namespace pipeshard
