#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {

// Each island reduces a part at its rank's proxy, and the proxies at the rank.
void AddReduceScatter(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const Parts parts(collective, collective.counts, topology.size());
  parts.ForEachSegment(schedule, [&](int64_t offset) {
    for (int rank = 0; rank < topology.size(); ++rank) {
      const bool is_own = rank == topology.rank();
      const Piece part = {parts.InInput(rank), is_own ? collective.output : nullptr,
                          parts.bytes(rank)};
      Piece share = part.Cut(offset, schedule.share_bytes());
      const Team& proxies = topology.ProxiesOf(rank);
      if (proxies.own >= 0 && !is_own) share.target = schedule.Stage(share.bytes);
      share.source =
          ReduceDirectly(schedule, 0, topology.island(), topology.ProxyOf(rank), share, collective);
      if (proxies.own < 0) continue;
      share.source =
          ReduceDirectly(schedule, 1, proxies, topology.IslandOf(rank), share, collective);
      if (is_own) FinishReduction(schedule, 1, share, collective);
    }
  });
}

}  // namespace pipeshard
