#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <vector>

#include "pipeshard/runtime/cuda/kernels/fault.h"
#include "pipeshard/runtime/cuda/stream.h"

namespace pipeshard::cuda {

// The streams of one device. Their entries are issued in the order in which they were enqueued,
// except that a stream which must wait lets the others pass, as far as CudaOperation allows.
class StreamSet {
 public:
  using Step = CudaOperation::Step;

  explicit StreamSet(Resources& resources) : resources_(resources) {}

  // The first is taken to compute, and the GPU prefers the others, for which peers may be waiting.
  // After an error, the stream can only note entries.
  CudaStream& Add(int capacity, absl::Status& error);

  // A run is Begin, Advance until it gives kIssued, which here means finished, and Clear.
  absl::Status Begin();
  absl::StatusOr<Step> Advance();
  void Clear();
  bool is_finished() const;

  // In the order of enqueueing, because the earliest is what the others wait behind.
  std::string DescribeUnfinished() const;
  absl::Status DescribeFault(const Fault& fault) const;

  // These two are for any thread.
  int64_t progress() const { return progress_.load(std::memory_order_relaxed); }
  const std::string* running() const { return running_.load(std::memory_order_acquire); }

 private:
  absl::StatusOr<bool> Retire();
  absl::StatusOr<Step> IssueOne();

  Resources& resources_;
  std::deque<CudaStream> streams_;
  std::vector<CudaStream*> by_ticket_;
  int64_t next_ticket_ = 0;
  TimeOrigin origin_;
  std::atomic<int64_t> progress_ = 0;
  std::atomic<const std::string*> running_ = nullptr;
};

}  // namespace pipeshard::cuda
