#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {

// Each island reduces at the root's proxy, and the proxies at the root.
void AddReduce(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const int root = collective.peer;
  const Team& proxies = topology.ProxiesOf(root);
  ForEachSegment(schedule, collective, [&](Piece segment) {
    if (topology.rank() != root) segment.target = schedule.Stage(segment.bytes);
    segment.source =
        ReduceByTree(schedule, 0, topology.island(), topology.ProxyOf(root), segment, collective);
    if (proxies.own < 0) return;
    segment.source =
        ReduceByTree(schedule, 1, proxies, topology.IslandOf(root), segment, collective);
    if (topology.rank() == root) FinishReduction(schedule, 1, segment, collective);
  });
}

}  // namespace pipeshard
