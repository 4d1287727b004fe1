#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/base/credentials.h"

namespace pipeshard::cli {

struct DaemonFlags {
  std::string listen;  // [HOST]:PORT. By default, port 7117 of the interface, or else of loopback.
  std::string interface;
  std::vector<std::string> folders;
  std::optional<int> cpu_devices;
  double drain_seconds = 60;
  Credentials credentials;
};

// Returns after SIGINT or SIGTERM, once its job has left.
absl::Status WorkerCommand(const DaemonFlags& flags);

}  // namespace pipeshard::cli
