#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {
namespace {

void AddEqualParts(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const Parts parts(collective, {}, topology.size());
  parts.ForEachSegment(schedule, [&](int64_t offset) {
    for (int rank = 0; rank < topology.size(); ++rank) {
      const Piece part = {parts.InInput(rank), parts.InOutput(rank), parts.bytes(rank)};
      const Piece share = part.Cut(offset, schedule.share_bytes());
      if (rank == topology.rank()) {
        schedule.Copy(0, {share.source, share.target, share.bytes});
        continue;
      }
      std::byte* const landing =
          share.source == share.target ? schedule.Stage(share.bytes) : share.target;
      schedule.At(0, 0).sends.push_back({rank, share.source, share.bytes});
      schedule.At(0, 0).receives.push_back({rank, landing, share.bytes});
      schedule.Copy(0, {landing, share.target, share.bytes});
    }
  });
}

void AddUnequalParts(RankSchedule& schedule, const Collective& collective) {
  const Topology& topology = schedule.topology();
  const Parts sent(collective, collective.counts, topology.size());
  const Parts received(collective, collective.output_counts, topology.size());
  for (int rank = 0; rank < topology.size(); ++rank) {
    const std::byte* const source = sent.InInput(rank);
    std::byte* const target = received.InOutput(rank);
    if (rank == topology.rank()) {
      if (collective.route == Collective::Route::kHere)
        schedule.Copy(0, {source, target, sent.bytes(rank)});
    } else {
      schedule.At(0, 0).sends.push_back({rank, source, sent.bytes(rank), &collective});
      schedule.At(0, 0).receives.push_back({rank, target, received.bytes(rank), &collective});
    }
  }
}

}  // namespace

// Every part has one reader, so proxies would save nothing.
void AddAllToAll(RankSchedule& schedule, const Collective& collective) {
  (collective.counts.empty() ? AddEqualParts : AddUnequalParts)(schedule, collective);
}

}  // namespace pipeshard
