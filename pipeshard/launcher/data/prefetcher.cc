#include "pipeshard/launcher/data/prefetcher.h"

#include <new>
#include <utility>

namespace pipeshard {
namespace {

constexpr size_t kDepth = 2;

// An exception would end the process from this thread.
absl::StatusOr<NamedTensors> ReadOrFail(const Prefetcher::Reader& read, int64_t index) {
  try {
    return read(index);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory while reading a batch");
  }
}

}  // namespace

Prefetcher::Prefetcher(Reader read, int64_t begin, int64_t end)
    : read_(std::move(read)),
      thread_([this, begin, end](const std::stop_token& stop) { ReadAll(stop, begin, end); }) {}

void Prefetcher::ReadAll(const std::stop_token& stop, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end && !stop.stop_requested(); ++index) {
    absl::StatusOr<NamedTensors> batch = ReadOrFail(read_, index);
    const bool has_failed = !batch.ok();
    std::unique_lock lock(mutex_);
    ready_.push_back(std::move(batch));
    changed_.notify_all();
    if (has_failed) return;
    changed_.wait(lock, stop, [this] { return ready_.size() < kDepth; });
  }
}

absl::StatusOr<NamedTensors> Prefetcher::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !ready_.empty(); });
  absl::StatusOr<NamedTensors> batch = std::move(ready_.front());
  ready_.pop_front();
  changed_.notify_all();
  return batch;
}

}  // namespace pipeshard
