#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "pipeshard/runtime/transport/doorbell.h"
#include "pipeshard/runtime/transport/ucx_worker.h"

namespace pipeshard {

// Shares a host's UCX worker among threads. Devices drive it while they poll or wait. When none has
// for a millisecond, a background thread takes over, so data also moves while they all compute.
class UcxDriver final : public Driver {
 public:
  explicit UcxDriver(UcxWorker& worker) : worker_(worker) {}
  ~UcxDriver() override;

  absl::Status Start();

  // Needed for any use of the worker, and of what its listener touches.
  std::unique_lock<std::mutex> Lock();

  bool Drive() override;
  void Sleep(int descriptor) override;

 private:
  enum class Readiness : uint8_t { kMoved, kArmed, kCannotArm };

  void RunInBackground();
  void NoteActivity();
  std::unique_lock<std::mutex> LockQuietly();
  Readiness PrepareToSleep();

  UcxWorker& worker_;
  std::mutex mutex_;
  std::atomic<int> lockers_ = 0;   // Threads that wait for the mutex. Drive gives way to them.
  std::atomic<int> sleepers_ = 0;  // Devices that sleep on the worker's descriptor.
  std::atomic<bool> is_active_ = false;
  std::atomic<bool> is_parked_ = false;  // The background thread sleeps without a time limit.
  std::atomic<bool> is_stopping_ = false;
  WakeDescriptor wake_;
  std::thread thread_;
};

}  // namespace pipeshard
