#include "pipeshard/runtime/executor/device_trace.h"

#include <algorithm>

namespace pipeshard {

Timing* DeviceTrace::Add(int instruction, int first_kernel) {
  if (entries_.size() == timings_.size()) return nullptr;
  entries_.push_back({instruction, first_kernel});
  return &timings_[entries_.size() - 1];
}

void DeviceTrace::Clear() {
  for (Timing& timing : timings_) {
    timing.begin.store(0, std::memory_order_relaxed);
    timing.end.store(0, std::memory_order_relaxed);
  }
}

// From the last to the first, so that what follows an unfinished entry is never seen to have begun.
void DeviceTrace::Read(DeviceId device, std::vector<TracedSpan>& spans) const {
  const auto first = std::ssize(spans);
  for (size_t i = entries_.size(); i-- > 0;) {
    const int64_t end = timings_[i].end;
    const int64_t begin = timings_[i].begin;
    if (begin == 0) continue;
    spans.push_back({device, entries_[i].instruction, entries_[i].first_kernel, begin, end});
  }
  std::reverse(spans.begin() + first, spans.end());
}

}  // namespace pipeshard
