#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// The hardware that a plan was made for. It cannot fail for the message of a Plan.
absl::StatusOr<Cluster> PlannedCluster(const proto::Plan& plan);

// By host. The plan's cluster must have been verified.
std::vector<bool> GpuHosts(const proto::Plan& plan);

}  // namespace pipeshard
