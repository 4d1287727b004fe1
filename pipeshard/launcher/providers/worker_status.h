// Asks workers to describe themselves. It needs no lease, and disturbs no job.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/proto/worker.pb.h"

namespace grpc {
class Channel;
}

namespace pipeshard {

struct StatusQuestion {
  Endpoint endpoint;
  Attempt attempt = {};
  bool lists_gpus = false;
  std::shared_ptr<grpc::Channel> channel = nullptr;  // By default, a new one.
};

// Asks all at once, and gives them the limits' timeout in all. A worker that is gone, frozen or cut
// off fails within seven seconds.
std::vector<absl::StatusOr<proto::WorkerStatus>> DescribeWorkers(
    const std::vector<StatusQuestion>& questions, const WaitLimits& limits);

// The error of a first call to a worker, in words for a person who may have the wrong address.
absl::Status ExplainFirstCall(const absl::Status& status);

}  // namespace pipeshard
