#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {

// A part crosses between islands at most once, so proxies would save nothing.
void AddGather(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const Parts parts(collective, collective.counts, topology.size());
  const int root = collective.peer;
  if (topology.rank() != root) {
    schedule.At(0, 0).sends.push_back({root, collective.input, parts.bytes(topology.rank())});
    return;
  }
  for (int rank = 0; rank < topology.size(); ++rank) {
    std::byte* const target = parts.InOutput(rank);
    if (rank == root) {
      schedule.Copy(0, {collective.input, target, parts.bytes(rank)});
    } else {
      schedule.At(0, 0).receives.push_back({rank, target, parts.bytes(rank)});
    }
  }
}

}  // namespace pipeshard
