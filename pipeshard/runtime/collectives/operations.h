// Each operation adds this rank's part of itself to a schedule, and has a file of its own.
#pragma once

#include <vector>

#include "pipeshard/runtime/collectives/schedule.h"

namespace pipeshard {

void AddBroadcast(Schedule& schedule, const Collective& collective);
void AddReduce(Schedule& schedule, const Collective& collective);
void AddAllReduce(Schedule& schedule, const Collective& collective);
void AddAllGather(Schedule& schedule, const Collective& collective);
void AddReduceScatter(Schedule& schedule, const Collective& collective);
void AddGather(Schedule& schedule, const Collective& collective);
void AddScatter(Schedule& schedule, const Collective& collective);
void AddAllToAll(Schedule& schedule, const Collective& collective);
void AddBarrier(Schedule& schedule);
// All of a batch's sends and receives.
void AddSendsAndReceives(Schedule& schedule, absl::Span<const Collective> batch);

// The rounds of a batch, which point into it.
std::vector<Round> ScheduleBatch(Schedule schedule, absl::Span<const Collective> batch);

}  // namespace pipeshard
