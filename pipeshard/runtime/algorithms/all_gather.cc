#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {

// Each part goes to its rank's proxies, which pass it on inside their islands.
void AddAllGather(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const Parts parts(collective, collective.counts, topology.size());
  parts.ForEachSegment(schedule, [&](int64_t offset) {
    for (int rank = 0; rank < topology.size(); ++rank) {
      std::byte* const target = parts.InOutput(rank);
      const Piece part = {rank == topology.rank() ? collective.input : target, target,
                          parts.bytes(rank)};
      const Piece share = part.Cut(offset, schedule.share_bytes());
      const Team& proxies = topology.ProxiesOf(rank);
      if (proxies.own >= 0) SpreadDirectly(schedule, 0, proxies, topology.IslandOf(rank), share);
      SpreadDirectly(schedule, 1, topology.island(), topology.ProxyOf(rank), share);
      schedule.Copy(1, {share.source, share.target, share.bytes});
    }
  });
}

}  // namespace pipeshard
