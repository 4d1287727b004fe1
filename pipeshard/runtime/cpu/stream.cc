#include "pipeshard/runtime/cpu/stream.h"

#include <algorithm>

#include "pipeshard/base/check.h"
#include "pipeshard/base/clock.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

using Step = CpuOperation::Step;
using Kind = CpuStream::Entry::Kind;

absl::StatusOr<Step> AdvanceEntry(const CpuStream::Entry& entry) {
  if (entry.kind == Kind::kOperation) return At(*entry.name, entry.operation->Advance());
  CpuEvent& event = *entry.event;
  if (entry.kind == Kind::kRecord) event.reached = std::max(event.reached, entry.record);
  return event.reached >= entry.record ? Step::kFinished : Step::kBlocked;
}

}  // namespace

CpuStream::CpuStream(int capacity, int64_t& next_ticket) : next_ticket_(next_ticket) {
  entries_.reserve(capacity);
}

void CpuStream::Enqueue(Operation& operation, const std::string& name) {
  Push({.operation = &static_cast<CpuOperation&>(operation), .name = &name});
}

void CpuStream::Record(Event& event) {
  auto& own = static_cast<CpuEvent&>(event);
  Push({.kind = Kind::kRecord, .event = &own, .record = ++own.enqueued});
}

void CpuStream::Wait(Event& event) {
  auto& own = static_cast<CpuEvent&>(event);
  Push({.kind = Kind::kWait, .event = &own, .record = own.enqueued});
}

absl::StatusOr<Step> CpuStream::Advance() {
  Timing* const timing = front().timing;
  if (timing != nullptr && timing->begin == 0) timing->begin = ClockNanoseconds();
  ASSIGN_OR_RETURN(const Step step, AdvanceEntry(front()));
  if (step != Step::kFinished) return step;
  if (timing != nullptr) timing->end = ClockNanoseconds();
  if (++next_ == entries_.size()) {
    entries_.clear();
    next_ = 0;
  }
  return step;
}

void CpuStream::Push(Entry entry) {
  PIPESHARD_CHECK(entries_.size() < entries_.capacity());
  entry.ticket = next_ticket_++;
  entries_.push_back(entry);
}

}  // namespace pipeshard
