#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace pipeshard {

// Wakes one thread when something that it polls may have changed. That thread reads rings(), polls,
// and passes what it read to Wait, so a ring in between is never lost.
class Doorbell {
 public:
  // A waiter spins for `spin` before it sleeps.
  explicit Doorbell(std::chrono::microseconds spin) : spin_(spin) {}

  uint64_t rings() const { return rings_.load(); }
  // Returns once rings() differs from `seen`.
  void Wait(uint64_t seen);

  // For any thread. Makes no system call unless the waiter sleeps.
  void Ring();

 private:
  const std::chrono::microseconds spin_;
  std::atomic<uint64_t> rings_ = 0;
  std::atomic<bool> sleeping_ = false;
  std::mutex mutex_;
  std::condition_variable rung_;
};

}  // namespace pipeshard
