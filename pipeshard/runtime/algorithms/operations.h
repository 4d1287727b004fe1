// Each operation adds this rank's part of itself to a schedule, and has a file of its own.
#pragma once

#include <vector>

#include "pipeshard/runtime/algorithms/schedule.h"

namespace pipeshard {

void AddBroadcast(RankSchedule& schedule, const Collective& collective);
void AddReduce(RankSchedule& schedule, const Collective& collective);
void AddAllReduce(RankSchedule& schedule, const Collective& collective);
void AddAllGather(RankSchedule& schedule, const Collective& collective);
void AddReduceScatter(RankSchedule& schedule, const Collective& collective);
void AddGather(RankSchedule& schedule, const Collective& collective);
void AddScatter(RankSchedule& schedule, const Collective& collective);
void AddAllToAll(RankSchedule& schedule, const Collective& collective);
void AddBarrier(RankSchedule& schedule);
// All of a batch's sends and receives.
void AddSendsAndReceives(RankSchedule& schedule, absl::Span<const Collective> batch);

// The rounds of a batch, which point into it.
std::vector<Round> ScheduleBatch(RankSchedule schedule, absl::Span<const Collective> batch);

}  // namespace pipeshard
