#pragma once

#include "absl/status/status.h"

namespace pipeshard {

class PhysicalMeshGroup;

// After a lost worker or a timeout, stops the workers that still answer, and adds to `failure` what
// each of their devices was waiting for. A timeout with a worker that no longer answers becomes
// kUnavailable, the code of a lost worker. Any other failure is returned as it is.
absl::Status StopAndReport(PhysicalMeshGroup& group, const absl::Status& failure);

}  // namespace pipeshard
