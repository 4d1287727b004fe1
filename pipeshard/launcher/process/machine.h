// Whether a plan's workers fit on this machine.
#pragma once

#include <cstdint>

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

absl::Status CheckFitsThisMachine(const MachineNeeds& needs);

}  // namespace pipeshard
