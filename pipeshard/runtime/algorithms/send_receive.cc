#include "pipeshard/runtime/algorithms/operations.h"

namespace pipeshard {

void AddSendsAndReceives(RankSchedule& schedule, absl::Span<const Collective> batch) {
  for (const Collective& entry : batch) {
    const int64_t bytes = entry.count * SizeOf(entry.dtype);
    if (entry.kind == Collective::Kind::kSend) {
      schedule.At(0, 0).sends.push_back({entry.peer, entry.input, bytes, &entry});
    } else if (entry.kind == Collective::Kind::kReceive) {
      schedule.At(0, 0).receives.push_back({entry.peer, entry.output, bytes, &entry});
    }
  }
}

}  // namespace pipeshard
