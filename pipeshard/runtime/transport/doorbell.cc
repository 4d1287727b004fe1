#include "pipeshard/runtime/transport/doorbell.h"

namespace pipeshard {

void Doorbell::Wait(uint64_t seen) {
  const auto spin_end = std::chrono::steady_clock::now() + spin_;
  while (std::chrono::steady_clock::now() < spin_end) {
    if (rings() != seen) return;
  }
  std::unique_lock lock(mutex_);
  sleeping_ = true;
  rung_.wait(lock, [&] { return rings() != seen; });
  sleeping_ = false;
}

void Doorbell::Ring() {
  ++rings_;
  if (!sleeping_) return;
  // Passing through the mutex puts the notification after the waiter's last look at the count.
  mutex_.lock();
  mutex_.unlock();
  rung_.notify_one();
}

}  // namespace pipeshard
