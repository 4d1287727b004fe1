// What a plan tells people about the search's choices.
#pragma once

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// Adds the plan's stages, and its counts.
void DescribePipeline(const Module& module, const Chain& chain, const Pipeline& pipeline,
                      const ShardingSearch& search, proto::Plan& plan);

}  // namespace pipeshard
