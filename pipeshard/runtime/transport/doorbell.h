#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

namespace pipeshard {

// A transport that moves only while some thread drives it. Thread-safe.
class Driver {
 public:
  virtual ~Driver() = default;

  // Does not wait. Returns whether anything moved.
  virtual bool Drive() = 0;
  // Returns when there may be something to drive, or when `descriptor` is readable.
  virtual void Sleep(int descriptor) = 0;
};

// Wakes a thread that sleeps on file descriptors.
class WakeDescriptor {
 public:
  WakeDescriptor();
  WakeDescriptor(const WakeDescriptor&) = delete;
  WakeDescriptor& operator=(const WakeDescriptor&) = delete;
  ~WakeDescriptor();

  // Negative if the process has run out of descriptors.
  int get() const { return descriptor_; }
  void Set() const;
  void Clear() const;

 private:
  int descriptor_;
};

// Wakes one thread when something that it polls may have changed. That thread reads rings(), polls,
// and passes what it read to Wait, so a ring in between is never lost.
class Doorbell {
 public:
  // A waiter spins for `spin` before it sleeps.
  explicit Doorbell(std::chrono::microseconds spin) : spin_(spin) {}

  uint64_t rings() const { return rings_.load(); }
  // Returns once rings() differs from `seen`.
  void Wait(uint64_t seen, bool may_spin = true);
  bool spins() const { return spin_.count() > 0; }

  // For any thread. Makes no system call unless the waiter sleeps.
  void Ring();

  // Between these calls, which nest, the waiter drives the transport. Nobody may be in Wait during
  // them. Only one driver is taken at a time, so a driver must also move without waiters.
  void Attach(Driver& driver);
  void Detach(Driver& driver);

 private:
  enum class Sleeper : uint8_t { kNone, kOnCondition, kOnDescriptor };

  void WaitDriving(uint64_t seen, std::chrono::microseconds spin);

  const std::chrono::microseconds spin_;
  std::atomic<uint64_t> rings_ = 0;
  std::atomic<Sleeper> sleeper_ = Sleeper::kNone;
  std::mutex mutex_;
  std::condition_variable rung_;
  Driver* driver_ = nullptr;
  int attachments_ = 0;
  std::optional<WakeDescriptor> wake_;
};

}  // namespace pipeshard
