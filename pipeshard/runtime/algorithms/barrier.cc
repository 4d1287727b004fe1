#include "pipeshard/runtime/algorithms/operations.h"

namespace pipeshard {

// Dissemination: after the step for a distance, a rank has heard from twice as many before it.
void AddBarrier(RankSchedule& schedule) {
  static constexpr std::byte kToken{};
  const int rank = schedule.topology().rank();
  const int size = schedule.topology().size();
  schedule.BeginSegment(1);
  std::byte* const heard = schedule.Stage(1);
  for (int distance = 1; distance < size; distance *= 2) {
    Round& round = schedule.At(0, distance);
    round.sends.push_back({(rank + distance) % size, &kToken, 1});
    round.receives.push_back({(rank - distance + size) % size, heard, 1});
  }
}

}  // namespace pipeshard
