// `pipeshard profile`: measures this machine's devices and links, and writes a cluster file.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/cli/common/hardware.h"

namespace pipeshard::cli {

struct ProfileOptions {
  std::string output;  // -o
  HardwareFlags hardware;
  TransportKind transport = TransportKind::kAutomatic;
};

absl::Status ProfileCommand(const ProfileOptions& options);

}  // namespace pipeshard::cli
