#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace pipeshard {

// How often a long wait looks for cancellation and progress.
inline constexpr std::chrono::milliseconds kWatchInterval(50);

// The deadline of a wait, which follows progress. It counts watch intervals and reads no clock, so
// time in which the whole process was suspended does not count.
class StallDetector {
 public:
  // `elsewhere` is a number that changes with the progress of other hosts. It is costly, so it is
  // asked for only after each quarter of the timeout without progress here. It may be null or
  // empty.
  explicit StallDetector(double timeout_seconds, int64_t progress = 0,
                         const std::function<int64_t()>* elsewhere = nullptr)
      : timeout_seconds_(timeout_seconds), here_(progress), ask_elsewhere_(elsewhere) {}

  // Call it after each watch interval, with a number that changes with progress here.
  bool HasStalled(int64_t progress = 0);

 private:
  const double timeout_seconds_;
  int64_t here_;
  const std::function<int64_t()>* ask_elsewhere_;
  int64_t elsewhere_ = 0;
  double still_seconds_ = 0;
  double asked_at_ = 0;  // The value of still_seconds_ at the latest question.
};

}  // namespace pipeshard
