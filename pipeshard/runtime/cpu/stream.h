#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/runtime/cpu/cpu_operation.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard {

// Counts records, so that an event can be used again without being reset.
struct CpuEvent final : Event {
  int64_t enqueued = 0;
  int64_t reached = 0;
};

// A queue, not a thread: the device advances it.
class CpuStream final : public Stream {
 public:
  struct Entry {
    enum class Kind { kOperation, kRecord, kWait };

    Kind kind = Kind::kOperation;
    CpuOperation* operation = nullptr;
    const std::string* name = nullptr;
    CpuEvent* event = nullptr;
    int64_t record = 0;  // Which record of the event.
    int64_t ticket = 0;  // Rises in the order of enqueueing, across the device's streams.
    Timing* timing = nullptr;

    bool computes() const { return operation != nullptr && operation->computes(); }
  };

  // The streams of a device share `next_ticket`.
  CpuStream(int capacity, int64_t& next_ticket);

  void Reserve(int capacity) override { entries_.reserve(capacity); }
  void Enqueue(Operation& operation, const std::string& name) override;
  void Record(Event& event) override;
  void Wait(Event& event) override;
  void TimeLast(Timing& timing) override { entries_.back().timing = &timing; }

  bool empty() const { return entries_.empty(); }
  // These two need a stream that is not empty.
  const Entry& front() const { return entries_[next_]; }
  absl::StatusOr<CpuOperation::Step> Advance();

 private:
  void Push(Entry entry);

  std::vector<Entry> entries_;
  size_t next_ = 0;
  int64_t& next_ticket_;
};

}  // namespace pipeshard
