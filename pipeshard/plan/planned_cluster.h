#pragma once

#include "absl/status/statusor.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// The hardware that a plan was made for. It cannot fail for the message of a Plan.
absl::StatusOr<Cluster> PlannedCluster(const proto::Plan& plan);

}  // namespace pipeshard
