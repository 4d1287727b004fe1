// Which bytes of its two buffers a route reads and writes on each device.
#pragma once

#include <map>

#include "absl/status/statusor.h"
#include "pipeshard/plan/verify/task_access.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct RouteAccess {
  using ByPosition = std::map<int, IntervalSet>;  // Every position that a piece names.

  const ByPosition& side(bool sending) const { return sending ? reads : writes; }

  ByPosition reads;       // Like a view, a repeated piece counts from its first byte to its last.
  ByPosition writes;      // Exact, so that a missing piece leaves a gap.
  int64_t scattered = 0;  // The repeats that had to be looked at one by one.
};

// Refuses a route that is malformed or writes a byte twice. Repeated pieces that interleave without
// gaps take no longer than single ones.
absl::StatusOr<RouteAccess> AccessOf(const proto::Route& route);

}  // namespace pipeshard
