// What a plan tells people about the search's choices.
#pragma once

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// Adds the plan's stages, and its counts.
void DescribePipeline(const Module& module, const Chain& chain, const Pipeline& pipeline,
                      const ShardingSearch& search, proto::Plan& plan);

// The share of its devices' stated memory that a mesh needs; 0 if none is stated.
double FullnessOf(const proto::Mesh& mesh);

// Says by how much the leanest plan is too large, what takes the memory, and what would help.
absl::Status NothingFits(const proto::Plan& leanest, const std::string& description,
                         const Parallelism& given);

}  // namespace pipeshard
