#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace pipeshard {

// Has UCX and NCCL use that interface, unless their own variables are set. Returns its address as a
// HOST, of IPv4 if it has one. It sets variables, so call it before any thread starts.
absl::StatusOr<std::string> UseInterface(const std::string& name);

}  // namespace pipeshard
