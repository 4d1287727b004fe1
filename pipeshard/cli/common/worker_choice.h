// From the flags that say where workers come from to a choice of them.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/cli/common/hardware.h"
#include "pipeshard/launcher/workers.h"

namespace pipeshard::cli {

struct WorkerFlags {
  bool uses_ssh = false;
  bool uses_slurm = false;
  SshHosts ssh;
  SlurmNodes slurm;
  std::string interface;
  bool has_token_file = false;
};

// With `has_plan` the shape is settled, and a cluster file only says where the hosts are.
absl::StatusOr<Workers> ChooseWorkers(WorkerFlags flags, const HardwareFlags& hardware,
                                      bool has_plan);

}  // namespace pipeshard::cli
