#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/plan/group_collective.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/executor/executor.h"
#include "pipeshard/runtime/executor/watchdog.h"

namespace pipeshard {

// One host's ranks of a job's communicator. Each has a thread and a stream of its own on a CPU back
// end, also on a host of GPUs, and its buffers lie outside the plan's arenas. So it shares the
// job's transports and cannot disturb a step. One thread at a time uses it.
class HostCommunicator {
 public:
  // `id` must differ from the plan's groups. The back end and `error` must outlive the
  // result.
  static absl::StatusOr<std::unique_ptr<HostCommunicator>> Open(int id,
                                                                std::vector<GroupRank> ranks,
                                                                Backend& backend, FirstError& error,
                                                                const Watchdog::Options& options);
  ~HostCommunicator();

  bool HasRanks(absl::Span<const GroupRank> ranks) const;
  bool is_prepared() const { return is_prepared_; }
  int64_t progress() const { return watchdog_->progress(); }

  // Takes the inputs, and opens the channels that a checked batch needs. `state` has the weights.
  absl::Status Prepare(const proto::PrepareCollectivesRequest& request, Executor& state);

  // Runs the batch that was prepared. Any error is final.
  absl::Status Run(Detector detect, proto::RunCollectivesResponse& response);

 private:
  struct Rank;

  explicit HostCommunicator(std::vector<GroupRank> ranks);
  void StartWatchdog(FirstError& error, const Watchdog::Options& options);

  const std::vector<GroupRank> ranks_;
  std::vector<std::unique_ptr<Rank>> local_;
  std::unique_ptr<ThreadTeam> threads_;
  std::optional<Watchdog> watchdog_;  // Once the devices exist.
  bool is_prepared_ = false;
};

}  // namespace pipeshard
