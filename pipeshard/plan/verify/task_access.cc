#include "pipeshard/plan/verify/task_access.h"

#include <algorithm>
#include <iterator>

#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

void IntervalSet::Add(Interval interval) {
  if (interval.size() <= 0) return;
  auto next = ends_.upper_bound(interval.begin);
  if (next != ends_.begin() && std::prev(next)->second >= interval.begin) --next;
  while (next != ends_.end() && next->first <= interval.end) {
    interval = {std::min(interval.begin, next->first), std::max(interval.end, next->second)};
    next = ends_.erase(next);
  }
  ends_.emplace_hint(next, interval.begin, interval.end);
}

void IntervalSet::Add(const IntervalSet& other) {
  for (const auto& [begin, end] : other.ends_) Add({begin, end});
}

bool IntervalSet::Contains(Interval interval) const {
  if (interval.size() <= 0) return true;
  const auto next = ends_.upper_bound(interval.begin);
  return next != ends_.begin() && std::prev(next)->second >= interval.end;
}

bool IntervalSet::Contains(const IntervalSet& other) const {
  return std::all_of(other.ends_.begin(), other.ends_.end(), [&](const auto& entry) {
    return Contains({entry.first, entry.second});
  });
}

bool IntervalSet::Overlaps(Interval interval) const {
  const auto next = ends_.lower_bound(interval.end);
  return interval.size() > 0 && next != ends_.begin() && std::prev(next)->second > interval.begin;
}

bool IntervalSet::Overlaps(const IntervalSet& other) const {
  return std::ranges::any_of(other.ends_, [&](const auto& entry) {
    return Overlaps({entry.first, entry.second});
  });
}

std::vector<Interval> IntervalSet::Missing(Interval interval) const {
  std::vector<Interval> gaps;
  auto next = ends_.upper_bound(interval.begin);
  if (next != ends_.begin()) --next;
  for (; next != ends_.end() && next->first < interval.end; ++next) {
    if (next->first > interval.begin) gaps.push_back({interval.begin, next->first});
    interval.begin = std::max(interval.begin, next->second);
  }
  if (interval.size() > 0) gaps.push_back(interval);
  return gaps;
}

TaskAccess AccessOf(const proto::Task& task) {
  TaskAccess access;
  const auto read = [&](const proto::View& view) {
    SlotAccess& slot = access[SlotId(view.slot())];
    for (const Interval& gap : slot.writes.Missing(ByteRange(view))) slot.needs.Add(gap);
  };
  for (const proto::Kernel& kernel : task.kernels()) {
    for (const proto::View& view : kernel.inputs()) read(view);
    for (int i = 0; i < kernel.outputs_size(); ++i) {
      const proto::View& view = kernel.outputs(i);
      if (AddsToOutput(kernel, i)) read(view);
      access[SlotId(view.slot())].writes.Add(ByteRange(view));
    }
  }
  return access;
}

}  // namespace pipeshard
