#pragma once

#include <chrono>

namespace pipeshard {

// Wall time since construction or the last Restart. Setting the clock does not affect it.
class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // Returns the time up to the restart, so that laps add up without gaps.
  double Restart() {
    const Clock::time_point before = start_;
    start_ = Clock::now();
    return std::chrono::duration<double>(start_ - before).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace pipeshard
