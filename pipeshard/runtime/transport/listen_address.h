#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace pipeshard {

// Refuses a malformed address or token, and an address beyond loopback without a token. It
// resolves no name and opens no socket. `service` says what would listen, such as "worker".
absl::Status CheckListenAddress(const std::string& listen, const std::string& token,
                                absl::string_view service);

}  // namespace pipeshard
