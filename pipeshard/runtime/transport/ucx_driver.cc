#include "pipeshard/runtime/transport/ucx_driver.h"

#include <poll.h>

#include <array>

namespace pipeshard {
namespace {

constexpr timespec kTick = {.tv_nsec = 1'000'000};
// UCX has no event for room in a peer's shared memory, so a sender that lacks it must look again.
constexpr timespec kRetry = {.tv_nsec = 20'000};
constexpr int kNoDescriptor = -1;
constexpr int kTriesBeforeBlocking = 2000;

void WaitForEither(int first, int second, const timespec* limit) {
  std::array<pollfd, 2> descriptors = {{{first, POLLIN}, {second, POLLIN}}};
  ppoll(descriptors.data(), descriptors.size(), limit, nullptr);
}

}  // namespace

absl::Status UcxDriver::Start() {
  if (wake_.get() < 0) return absl::ResourceExhaustedError("there is no file descriptor left");
  thread_ = std::thread([this] { RunInBackground(); });
  return absl::OkStatus();
}

UcxDriver::~UcxDriver() {
  if (!thread_.joinable()) return;
  is_stopping_ = true;
  wake_.Set();
  thread_.join();
}

std::unique_lock<std::mutex> UcxDriver::Lock() {
  NoteActivity();
  return LockQuietly();
}

bool UcxDriver::Drive() {
  NoteActivity();
  if (lockers_.load(std::memory_order_relaxed) > 0) return false;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock.owns_lock() && worker_.Progress();
}

void UcxDriver::Sleep(int descriptor) {
  const Readiness readiness = PrepareToSleep();
  if (readiness == Readiness::kMoved) return;
  ++sleepers_;
  WaitForEither(descriptor, worker_.descriptor(),
                readiness == Readiness::kArmed ? nullptr : &kRetry);
  --sleepers_;
  NoteActivity();
}

// It stays off the worker's descriptor while devices drive or sleep there, or each packet would
// wake it too.
void UcxDriver::RunInBackground() {
  while (!is_stopping_) {
    if (is_active_.exchange(false)) {
      WaitForEither(wake_.get(), kNoDescriptor, &kTick);
      wake_.Clear();
      continue;
    }
    const Readiness readiness = PrepareToSleep();
    if (readiness == Readiness::kMoved) continue;
    is_parked_ = true;
    if (!is_active_) {
      const bool devices_watch = sleepers_ > 0 && readiness == Readiness::kArmed;
      WaitForEither(wake_.get(), devices_watch ? kNoDescriptor : worker_.descriptor(),
                    readiness == Readiness::kArmed ? nullptr : &kRetry);
    }
    is_parked_ = false;
    wake_.Clear();
  }
}

void UcxDriver::NoteActivity() {
  if (is_active_) return;
  is_active_ = true;
  if (is_parked_.exchange(false)) wake_.Set();
}

std::unique_lock<std::mutex> UcxDriver::LockQuietly() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock.owns_lock()) return lock;
  ++lockers_;
  for (int tries = 0; tries < kTriesBeforeBlocking && !lock.try_lock();) ++tries;
  if (!lock.owns_lock()) lock.lock();
  --lockers_;
  return lock;
}

UcxDriver::Readiness UcxDriver::PrepareToSleep() {
  const std::unique_lock lock = LockQuietly();
  if (worker_.Progress()) return Readiness::kMoved;
  if (worker_.Arm()) return Readiness::kArmed;
  // The first refusal may only have cleared an old event.
  if (worker_.Progress()) return Readiness::kMoved;
  return worker_.Arm() ? Readiness::kArmed : Readiness::kCannotArm;
}

}  // namespace pipeshard
