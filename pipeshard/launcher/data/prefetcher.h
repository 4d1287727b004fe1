#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <new>
#include <thread>

#include "absl/status/statusor.h"

namespace pipeshard {

// Reads the items from `begin` up to `end` on a thread of its own, at most two ahead of Next.
template <typename Item>
class Prefetcher {
 public:
  using Reader = std::function<absl::StatusOr<Item>(int64_t index)>;

  Prefetcher(Reader read, int64_t begin, int64_t end)
      : read_(std::move(read)),
        thread_([this, begin, end](const std::stop_token& stop) { ReadAll(stop, begin, end); }) {}

  // Once for each item, and not after an error.
  absl::StatusOr<Item> Next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !ready_.empty(); });
    absl::StatusOr<Item> item = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return item;
  }

 private:
  static constexpr size_t kDepth = 2;

  // An exception would end the process from this thread.
  absl::StatusOr<Item> ReadOrFail(int64_t index) const {
    try {
      return read_(index);
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError("out of memory while reading a batch");
    }
  }

  void ReadAll(const std::stop_token& stop, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end && !stop.stop_requested(); ++index) {
      absl::StatusOr<Item> item = ReadOrFail(index);
      const bool has_failed = !item.ok();
      std::unique_lock lock(mutex_);
      ready_.push_back(std::move(item));
      changed_.notify_all();
      if (has_failed) return;
      changed_.wait(lock, stop, [this] { return ready_.size() < kDepth; });
    }
  }

  Reader read_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<absl::StatusOr<Item>> ready_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace pipeshard
