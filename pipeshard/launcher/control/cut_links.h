// Workers that answer the launcher, and cannot reach each other.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

class PhysicalMeshGroup;

// Returns `failure`, the result of connecting the group. If a connection was lost and all workers
// still answer, it asks them whom they cannot reach, and adds that.
absl::Status ReportCutLinks(PhysicalMeshGroup& group, const proto::ConnectRequest& meeting,
                            const absl::Status& failure);

// For the result of ReportCutLinks: a few hosts without which the others all reach each other.
// There are none for any other status.
std::vector<int> HostsCutFromPeers(const absl::Status& failure);

}  // namespace pipeshard
