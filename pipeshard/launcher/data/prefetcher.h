#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "pipeshard/base/tensor.h"

namespace pipeshard {

// Reads the batches from `begin` up to `end` on a thread of its own, at most two ahead of Next.
class Prefetcher {
 public:
  using Reader = std::function<absl::StatusOr<NamedTensors>(int64_t index)>;

  Prefetcher(Reader read, int64_t begin, int64_t end);

  // Once for each batch, and not after an error.
  absl::StatusOr<NamedTensors> Next();

 private:
  void ReadAll(const std::stop_token& stop, int64_t begin, int64_t end);

  Reader read_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<absl::StatusOr<NamedTensors>> ready_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace pipeshard
