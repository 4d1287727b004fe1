// Whether workers can run a plan, going by what they say of themselves. Nothing here makes a call.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/proto/plan.pb.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

struct WorkerAnswer {
  std::string address;
  absl::Status lease;
  absl::StatusOr<proto::WorkerStatus> status;
  std::vector<int> gpus = {};  // Those that its provider has chosen and checked, if it has.
};

// How one host's worker is to run its devices.
struct HostSettings {
  bool cores_are_shared = false;
  std::vector<int> gpus;
};

// Both are by host. The error has a line for every problem of every host. It is kUnavailable if a
// worker is out of reach, and kInvalidArgument if the plan or the credentials alone are at fault.
absl::StatusOr<std::vector<HostSettings>> CheckWorkers(const proto::Plan& plan,
                                                       const std::vector<WorkerAnswer>& answers);

}  // namespace pipeshard
