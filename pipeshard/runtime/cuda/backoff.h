#pragma once

#include <chrono>
#include <thread>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/clock.h"

namespace pipeshard::cuda {

// Paces a thread that polls: it spins for a short while after anything has moved, and then naps.
class Backoff {
 public:
  explicit Backoff(bool may_spin) : spin_nanoseconds_(may_spin ? kSpinNanoseconds : 0) {}

  void Reset() { idle_since_ = 0; }

  void Pause() {
    const int64_t now = ClockNanoseconds();
    if (idle_since_ == 0) idle_since_ = now;
    const int64_t idle = now - idle_since_;
    if (idle < spin_nanoseconds_) return std::this_thread::yield();
    std::this_thread::sleep_for(idle < kLongWaitNanoseconds ? kShortNap : kLongNap);
  }

 private:
  static constexpr int64_t kSpinNanoseconds = 200'000;
  static constexpr int64_t kLongWaitNanoseconds = 100'000'000;
  static constexpr std::chrono::microseconds kShortNap{20};
  static constexpr std::chrono::microseconds kLongNap{500};

  const int64_t spin_nanoseconds_;
  int64_t idle_since_ = 0;
};

// Returns whether `is_done` came true within the time.
inline bool PollFor(std::chrono::seconds time, absl::FunctionRef<bool()> is_done) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  for (Backoff backoff(/*may_spin=*/false); !is_done(); backoff.Pause()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace pipeshard::cuda
