#include "pipeshard/runtime/algorithms/operations.h"

namespace pipeshard {
namespace {

void Add(RankSchedule& schedule, const Collective& collective) {
  using enum Collective::Kind;
  // The pairs of an all-to-all compare their counts.
  if (collective.route != Collective::Route::kHere && collective.output_counts.empty())
    return AddBarrier(schedule);
  switch (collective.kind) {
    case kBroadcast:
      return AddBroadcast(schedule, collective);
    case kReduce:
      return AddReduce(schedule, collective);
    case kAllReduce:
      return AddAllReduce(schedule, collective);
    case kAllGather:
      return AddAllGather(schedule, collective);
    case kReduceScatter:
      return AddReduceScatter(schedule, collective);
    case kGather:
      return AddGather(schedule, collective);
    case kScatter:
      return AddScatter(schedule, collective);
    case kAllToAll:
      return AddAllToAll(schedule, collective);
    case kBarrier:
      return AddBarrier(schedule);
    case kSend:
    case kReceive:
      return;
  }
}

}  // namespace

// Sends and receives come last, since a peer may have left theirs for its next batch.
std::vector<Round> ScheduleBatch(RankSchedule schedule, absl::Span<const Collective> batch) {
  for (const Collective& collective : batch) Add(schedule, collective);
  schedule.Fence();
  AddSendsAndReceives(schedule, batch);
  return schedule.Finish();
}

}  // namespace pipeshard
