#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {

// The root's proxies get the values first, and pass them on inside their islands.
void AddBroadcast(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const int root = collective.peer;
  const Team& proxies = topology.ProxiesOf(root);
  ForEachSegment(schedule, collective, [&](Piece segment) {
    if (topology.rank() != root) segment.source = segment.target;
    if (proxies.own >= 0) SpreadByTree(schedule, 0, proxies, topology.IslandOf(root), segment);
    SpreadByTree(schedule, 1, topology.island(), topology.ProxyOf(root), segment);
    schedule.Copy(1, {segment.source, segment.target, segment.bytes});
  });
}

}  // namespace pipeshard
