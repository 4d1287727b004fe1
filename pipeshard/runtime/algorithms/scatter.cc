#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {

// A part crosses between islands at most once, so proxies would save nothing.
void AddScatter(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const Parts parts(collective, collective.counts, topology.size());
  const int root = collective.peer;
  if (topology.rank() != root) {
    schedule.At(0, 0).receives.push_back({root, collective.output, parts.bytes(topology.rank())});
    return;
  }
  for (int rank = 0; rank < topology.size(); ++rank) {
    const std::byte* const source = parts.InInput(rank);
    if (rank == root) {
      schedule.Copy(0, {source, collective.output, parts.bytes(rank)});
    } else {
      schedule.At(0, 0).sends.push_back({rank, source, parts.bytes(rank)});
    }
  }
}

}  // namespace pipeshard
