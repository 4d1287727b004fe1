#include "pipeshard/launcher/job_communicator.h"

#include "pipeshard/base/status.h"

namespace pipeshard {

absl::StatusOr<RankResults> JobCommunicator::Run(const JobCollective& collective) {
  ASSIGN_OR_RETURN(std::vector<RankResults> results, runner_({&collective, 1}));
  return std::move(results.front());
}

absl::StatusOr<std::vector<RankResults>> JobCommunicator::RunCoalesced(
    absl::Span<const JobCollective> batch) {
  return runner_(batch);
}

}  // namespace pipeshard
