// Completes the first error of an attempt with what its remaining workers know. Only a lost worker
// or a timeout leaves anything to ask; any other failure is returned as it is.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

class PhysicalMeshGroup;

// For a group that is connected. Stops the workers that still answer, and adds what each of their
// devices was waiting for. A timeout with a worker that no longer answers becomes kUnavailable, the
// code of a lost worker.
absl::Status StopAndReport(PhysicalMeshGroup& group, const absl::Status& failure);

// For a group that has failed to connect. If all workers still answer, it adds whom they cannot
// reach.
absl::Status ReportCutLinks(PhysicalMeshGroup& group, const proto::ConnectRequest& rendezvous,
                            const absl::Status& failure);

// For the result of ReportCutLinks: a few hosts without which the others all reach each other.
// There are none for any other status.
std::vector<int> HostsCutFromPeers(const absl::Status& failure);

}  // namespace pipeshard
