#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// Refuses a malformed address or token, and an address beyond loopback without TLS, or whose TLS
// comes from a short token. It resolves no name and opens no socket. `service` says what would
// listen, such as "worker".
absl::Status CheckListenAddress(const std::string& listen, const Secrets& secrets,
                                absl::string_view service);

}  // namespace pipeshard
