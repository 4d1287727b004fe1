#pragma once

#include <atomic>
#include <thread>

namespace pipeshard {

// For waits that last nanoseconds, unless the other thread has lost its core.
template <typename Condition>
void SpinUntil(const Condition& condition) {
  constexpr int kTriesBeforeYielding = 2000;
  for (int tries = 0; tries < kTriesBeforeYielding; ++tries) {
    if (condition()) return;
  }
  while (!condition()) std::this_thread::yield();
}

// For short sections where contention is the rule, and a mutex would put a thread to sleep.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) {
      SpinUntil([&] { return !held_.load(std::memory_order_relaxed); });
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace pipeshard
