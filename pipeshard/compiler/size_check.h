#pragma once

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

// Refuses at once what is far too large for any layout, since the search takes longest on that. A
// near miss passes: the search then tells how much is lacking, and where.
absl::Status CheckMightFit(const Module& module, const Cluster& cluster);

}  // namespace pipeshard
