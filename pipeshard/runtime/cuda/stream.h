#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/operation.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard::cuda {

class CudaStream;

// The entry of its latest record. It has no CUDA event of its own, so it can be recorded again
// while a wait for an earlier record is still held back.
struct CudaEvent final : Event {
  const CudaStream* stream = nullptr;
  int64_t entry = 0;  // Counts all that the stream ever took.
};

// A moment that both the host's clock and the GPU's know.
struct TimeOrigin {
  cudaEvent_t event = nullptr;
  int64_t nanoseconds = 0;
};

// Notes its entries, and issues them piece by piece when the device says so. After each piece it
// puts a mark, which is an event, and it keeps only so many marks ahead of the GPU: a CUDA call
// blocks once the GPU's queue is full, which behind a hung transfer would be for ever.
class CudaStream final : public Stream {
 public:
  using Step = CudaOperation::Step;

  static constexpr int64_t kNoTicket = std::numeric_limits<int64_t>::max();

  struct Entry {
    CudaOperation* operation = nullptr;  // Null for a record or a wait.
    const std::string* name = nullptr;
    CudaEvent awaited;
    Timing* timing = nullptr;
    int64_t ticket = 0;  // Rises in the order of enqueueing, across the device's streams.
    int64_t last_mark = 0;

    bool Is(CudaOperation::Kind kind) const {
      return operation != nullptr && operation->kind() == kind;
    }
  };

  // The streams of a device share `next_ticket`.
  CudaStream(int capacity, int64_t& next_ticket);
  absl::Status Open(Resources& resources, bool urgent);

  void Reserve(int capacity) override { entries_.reserve(capacity); }
  void Enqueue(Operation& operation, const std::string& name) override;
  void Record(Event& event) override;
  void Wait(Event& event) override;
  void TimeLast(Timing& timing) override;

  cudaStream_t handle() const { return stream_; }
  const std::vector<Entry>& entries() const { return entries_; }
  bool is_timed() const { return is_timed_; }
  // Whether the GPU may still have work of it.
  bool is_ahead() const { return retired_marks_ < issued_marks_; }
  // The earliest entry that the GPU is not known to have finished; null if there is none.
  const Entry* unfinished() const;

  // Of the first entry, and of the first transfer, that is not issued whole; or kNoTicket.
  int64_t ticket() const { return TicketOf(next_); }
  int64_t transfer_ticket() const { return TicketOf(next_transfer_); }

  // Issues a piece of that entry, which must exist. `first_transfer` is the least transfer_ticket
  // of the device's streams.
  absl::StatusOr<Step> Issue(int64_t first_transfer);
  // Takes note of the marks that the GPU has passed, and returns how many there were.
  absl::StatusOr<int> Retire(const TimeOrigin& origin);
  // Forgets its entries. Unless they have finished, nothing may be issued again.
  void Clear();

 private:
  static constexpr int kMarks = 32;

  struct Mark {
    cudaEvent_t plain = nullptr;
    cudaEvent_t timed = nullptr;  // Costs the GPU more.
    size_t entry = 0;
    std::atomic<int64_t>* time = nullptr;

    cudaEvent_t event() const { return time == nullptr ? plain : timed; }
  };

  void Push(Entry entry);
  int64_t TicketOf(size_t entry) const;
  void FindNextTransfer();
  absl::StatusOr<Step> IssuePiece(int64_t first_transfer);
  absl::StatusOr<Step> IssueWait(const CudaEvent& awaited);
  absl::Status AddMark(std::atomic<int64_t>* time);
  absl::StatusOr<bool> RetireOne(const TimeOrigin& origin);

  int64_t& next_ticket_;
  cudaStream_t stream_ = nullptr;
  std::vector<Entry> entries_;
  int64_t cleared_entries_ = 0;
  size_t next_ = 0;
  size_t next_transfer_ = 0;
  bool has_begun_ = false;  // The next entry.
  bool is_timed_ = false;
  std::array<Mark, kMarks> marks_;  // A ring.
  int64_t issued_marks_ = 0;
  int64_t retired_marks_ = 0;
};

}  // namespace pipeshard::cuda
