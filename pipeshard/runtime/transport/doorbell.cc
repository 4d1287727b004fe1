#include "pipeshard/runtime/transport/doorbell.h"

#include <sys/eventfd.h>
#include <unistd.h>

namespace pipeshard {

using Clock = std::chrono::steady_clock;

WakeDescriptor::WakeDescriptor() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

WakeDescriptor::~WakeDescriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

void WakeDescriptor::Set() const { eventfd_write(descriptor_, 1); }

void WakeDescriptor::Clear() const {
  eventfd_t ignored = 0;
  eventfd_read(descriptor_, &ignored);
}

void Doorbell::Wait(uint64_t seen, bool may_spin) {
  const std::chrono::microseconds spin = may_spin ? spin_ : std::chrono::microseconds(0);
  if (driver_ != nullptr) return WaitDriving(seen, spin);
  const auto spin_end = Clock::now() + spin;
  while (Clock::now() < spin_end) {
    if (rings() != seen) return;
  }
  std::unique_lock lock(mutex_);
  sleeper_ = Sleeper::kOnCondition;
  rung_.wait(lock, [&] { return rings() != seen; });
  sleeper_ = Sleeper::kNone;
}

void Doorbell::WaitDriving(uint64_t seen, std::chrono::microseconds spin) {
  auto spin_end = Clock::now() + spin;
  while (rings() == seen) {
    if (driver_->Drive()) {
      spin_end = Clock::now() + spin;
    } else if (Clock::now() >= spin_end) {
      sleeper_ = Sleeper::kOnDescriptor;
      if (rings() == seen) driver_->Sleep(wake_->get());
      sleeper_ = Sleeper::kNone;
      wake_->Clear();
    }
  }
}

void Doorbell::Ring() {
  ++rings_;
  const Sleeper sleeper = sleeper_;
  if (sleeper == Sleeper::kOnDescriptor) wake_->Set();
  if (sleeper != Sleeper::kOnCondition) return;
  // Passing through the mutex puts the notification after the waiter's last look at the count.
  mutex_.lock();
  mutex_.unlock();
  rung_.notify_one();
}

void Doorbell::Attach(Driver& driver) {
  if (!wake_) wake_.emplace();
  if (driver_ == nullptr && wake_->get() >= 0) driver_ = &driver;
  if (driver_ == &driver) ++attachments_;
}

void Doorbell::Detach(Driver& driver) {
  if (driver_ == &driver && --attachments_ == 0) driver_ = nullptr;
}

}  // namespace pipeshard
