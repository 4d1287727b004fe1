#pragma once

#include "absl/status/status.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// Refuses a verified plan that would take too many threads on a host, or more than `free_bytes`
// for its prepared instructions, which lie outside the devices' arenas. It reserves nothing.
absl::Status CheckHostLimits(const proto::Plan& plan, int host, int64_t free_bytes);

}  // namespace pipeshard
