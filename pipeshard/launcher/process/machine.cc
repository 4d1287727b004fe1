#include "pipeshard/launcher/process/machine.h"

#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

absl::Status CheckDescriptors(int hosts, int devices) {
  // Two pipes and two sockets for each worker, and room for gRPC's own descriptors and our files.
  // A worker inherits the limit. It needs as many for its peers, and one for each of its devices.
  const rlim_t needed = 4 * static_cast<rlim_t>(hosts) + 32 + (hosts > 1 ? devices / hosts : 0);
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return absl::OkStatus();
  return InvalidArgument("running ", Plural(hosts, "worker"), " takes up to ", needed,
                         " file descriptors, and the limit is ", limit.rlim_cur,
                         "; raise it with `ulimit -n`");
}

}  // namespace

MachineNeeds NeedsOf(const proto::Plan& plan) {
  constexpr int64_t kWorkerBytes = int64_t{16} << 20;  // A worker's memory besides its arenas.
  constexpr double kMostBytes = 0x1p62;
  MachineNeeds needs = {.hosts = plan.devices_per_host_size()};
  auto bytes = static_cast<double>(needs.hosts * kWorkerBytes);  // The sum may overflow an integer.
  const std::vector<bool> gpu_hosts = GpuHosts(plan);
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (!place.mesh.valid()) continue;
    ++needs.devices;
    if (!gpu_hosts[place.host]) bytes += static_cast<double>(ArenaBytes(MeshOf(plan, place.mesh)));
  }
  needs.memory_bytes = static_cast<int64_t>(std::min(bytes, kMostBytes));
  return needs;
}

absl::Status CheckFitsThisMachine(const MachineNeeds& needs) {
  if (needs.hosts > kMaxLocalHosts || needs.devices > kMaxLocalDevices) {
    return InvalidArgument("the plan has ", Plural(needs.hosts, "host"), " and ",
                           Plural(needs.devices, "device"), ", and one machine runs at most ",
                           kMaxLocalHosts, " hosts and ", kMaxLocalDevices,
                           " devices; compile for a smaller mesh");
  }
  const FreeMemory room = FindFreeMemory();
  if (needs.memory_bytes > room.bytes) {
    return InvalidArgument("the plan needs ", FormatBytes(needs.memory_bytes), " of memory, and ",
                           room.owner, " has ", FormatBytes(room.bytes),
                           " free; use more microbatches, a smaller batch or fewer ",
                           "devices in a stage");
  }
  return CheckDescriptors(needs.hosts, needs.devices);
}

}  // namespace pipeshard
