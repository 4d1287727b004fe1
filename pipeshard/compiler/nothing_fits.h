// The refusal of a job that no plan fits in memory.
#pragma once

#include <string>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// The share of its devices' stated memory that a mesh needs; 0 if none is stated.
double FullnessOf(const proto::Mesh& mesh);

// Says by how much the leanest plan is too large, what takes the memory, and what would help.
// `cure` is a change with which a plan has been found to fit.
absl::Status NothingFits(const proto::Plan& leanest, const std::string& description,
                         const Parallelism& given, const std::string& cure = "");

}  // namespace pipeshard
