#include "pipeshard/cli/common/worker_choice.h"

#include <utility>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/mesh/host_addresses.h"

namespace pipeshard::cli {

absl::StatusOr<Workers> ChooseWorkers(WorkerFlags flags, const HardwareFlags& hardware,
                                      bool has_plan) {
  const std::string& file = hardware.cluster;
  std::vector<std::string> addresses;
  if (!file.empty()) {
    ASSIGN_OR_RETURN(addresses, LoadHostAddresses(file));
    if (has_plan && addresses.empty()) {
      return InvalidArgument(file, " gives no address, and the plan already has its hosts' shape; ",
                             "`run` takes --cluster only for daemons and for --ssh");
    }
  }
  const bool starts_elsewhere = flags.uses_ssh || flags.uses_slurm;
  if (!flags.interface.empty() && !starts_elsewhere) {
    return InvalidArgument(
        "--interface needs --ssh or --slurm; a daemon's --listen chooses its own");
  }
  if (!starts_elsewhere && !addresses.empty()) return Daemons{std::move(addresses)};
  if (flags.has_token_file) {
    return InvalidArgument("--token-file needs daemons, which --cluster names by their addresses; ",
                           "workers that the job starts get a random token");
  }
  if (flags.uses_ssh) {
    if (addresses.empty()) {
      return InvalidArgument("--ssh needs --cluster with a file that gives each host's address");
    }
    flags.ssh.destinations = std::move(addresses);
    flags.ssh.interface = flags.interface;
    return std::move(flags.ssh);
  }
  if (!flags.uses_slurm) return LocalWorkers{};
  if (!addresses.empty()) {
    return InvalidArgument("--slurm and the addresses in ", file, " conflict, since Slurm chooses ",
                           "the nodes; name some with --slurm-option=--nodelist=NAMES");
  }
  if (!has_plan && file.empty() && !hardware.mesh) {
    return InvalidArgument(
        "--slurm needs --mesh or --cluster, such as --mesh 2x8 for two nodes of eight devices");
  }
  flags.slurm.interface = flags.interface;
  return std::move(flags.slurm);
}

}  // namespace pipeshard::cli
