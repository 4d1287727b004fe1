// Which bytes of its slots a task reads and writes. A strided view counts as the whole range from
// its first byte to its last.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/mesh/layout.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

class IntervalSet {
 public:
  void Add(Interval interval);
  void Add(const IntervalSet& other);
  bool Contains(Interval interval) const;
  bool Contains(const IntervalSet& other) const;
  bool Overlaps(Interval interval) const;
  bool Overlaps(const IntervalSet& other) const;
  // The parts of `interval` that the set lacks.
  std::vector<Interval> Missing(Interval interval) const;

  bool empty() const { return ends_.empty(); }
  int64_t end() const { return empty() ? 0 : ends_.rbegin()->second; }
  bool operator<(const IntervalSet& other) const { return ends_ < other.ends_; }

 private:
  std::map<int64_t, int64_t> ends_;  // By beginning. Intervals neither overlap nor touch.
};

struct SlotAccess {
  IntervalSet needs;  // Read before the task itself has written them.
  IntervalSet writes;
};

// The kernels must have passed CheckKernel.
using TaskAccess = std::map<SlotId, SlotAccess>;
TaskAccess AccessOf(const proto::Task& task);

}  // namespace pipeshard
