#include "pipeshard/runtime/executor/thread_team.h"

#include <system_error>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/check.h"

namespace pipeshard {

absl::StatusOr<std::unique_ptr<ThreadTeam>> ThreadTeam::Create(int size) {
  std::unique_ptr<ThreadTeam> team(new ThreadTeam);
  try {
    for (int i = 0; i < size; ++i) team->threads_.emplace_back(&ThreadTeam::Serve, team.get(), i);
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot start ", size, " threads: ", error.what(), "; use fewer devices on each host"));
  }
  return team;
}

ThreadTeam::~ThreadTeam() {
  Wait();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadTeam::Start(std::function<void(int)> work) {
  {
    const std::lock_guard lock(mutex_);
    PIPESHARD_CHECK(busy_ == 0);
    work_ = std::move(work);
    busy_ = threads_.size();
    ++round_;
  }
  started_.notify_all();
}

void ThreadTeam::Wait() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return busy_ == 0; });
}

bool ThreadTeam::WaitFor(std::chrono::nanoseconds time) {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, time, [&] { return busy_ == 0; });
}

void ThreadTeam::Serve(int index) {
  for (int64_t served = 0;; ++served) {
    std::unique_lock lock(mutex_);
    started_.wait(lock, [&] { return stopping_ || round_ > served; });
    if (stopping_) return;
    lock.unlock();
    work_(index);
    lock.lock();
    const bool is_last = --busy_ == 0;
    lock.unlock();
    if (is_last) finished_.notify_all();
  }
}

}  // namespace pipeshard
