// Whether a plan's workers fit on this machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/status.h"

namespace pipeshard {
namespace proto {
class Plan;
}

inline constexpr int kMaxLocalHosts = 128;
inline constexpr int kMaxLocalDevices = 1024;

struct MachineNeeds {
  int hosts = 0;
  int devices = 0;           // Without the idle ones.
  int64_t memory_bytes = 0;  // Without what lies on GPUs.
};

MachineNeeds NeedsOf(const proto::Plan& plan);

struct MemoryLimit {
  int64_t bytes = 0;
  std::string source;  // The file that states it.
};

// The least of the available memory and the limits of this process's control groups, of version 1
// or 2. `root` is where proc/ and sys/ lie.
std::optional<MemoryLimit> FindMemoryLimit(const std::filesystem::path& root = "/");

absl::Status CheckFitsThisMachine(const MachineNeeds& needs);

}  // namespace pipeshard
