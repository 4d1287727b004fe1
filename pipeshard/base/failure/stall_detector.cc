#include "pipeshard/base/failure/stall_detector.h"

#include <utility>

namespace pipeshard {

bool StallDetector::HasStalled(int64_t progress) {
  still_seconds_ += std::chrono::duration<double>(kWatchInterval).count();
  bool moved = std::exchange(here_, progress) != progress;
  const bool is_due =
      still_seconds_ >= timeout_seconds_ || still_seconds_ - asked_at_ >= timeout_seconds_ / 4;
  if (!moved && is_due && ask_elsewhere_ != nullptr && *ask_elsewhere_) {
    const int64_t answer = (*ask_elsewhere_)();
    moved = std::exchange(elsewhere_, answer) != answer;
    asked_at_ = still_seconds_;
  }
  if (moved) still_seconds_ = asked_at_ = 0;
  return still_seconds_ >= timeout_seconds_;
}

}  // namespace pipeshard
