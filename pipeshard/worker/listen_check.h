#pragma once

#include "absl/status/status.h"
#include "pipeshard/worker/serve.h"

namespace pipeshard {

// Refuses a malformed address or token, and an address beyond loopback without a token or TLS; and
// for a daemon, a folder that is not there. It resolves no name and opens no socket.
absl::Status CheckWorkerOptions(const WorkerOptions& options);

}  // namespace pipeshard
