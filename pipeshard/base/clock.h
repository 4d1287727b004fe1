#pragma once

#include <chrono>
#include <cstdint>

namespace pipeshard {

// A clock that the processes of one machine share, and that is never set. It is above 0.
inline int64_t ClockNanoseconds() {
  const std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
  return time.count();
}

}  // namespace pipeshard
