// Which network interface UCX and NCCL use. Both functions set those libraries' variables unless
// they are set, so call them before any thread starts.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace pipeshard {

// Returns its address as a HOST, of IPv4 if it has one.
absl::StatusOr<std::string> UseInterface(const std::string& name);

// The one whose address is `host`, if there is one. It does not keep UCX from RDMA devices.
void UseInterfaceOf(const std::string& host);

}  // namespace pipeshard
