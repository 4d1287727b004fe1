#include "pipeshard/launcher/machine.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/str_split.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/planned_cluster.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

using std::filesystem::path;

void AddAvailableMemory(const path& file, std::vector<MemoryLimit>& limits) {
  std::ifstream stream(file);
  for (std::string word; stream >> word;) {
    int64_t kibibytes = 0;
    if (word == "MemAvailable:" && stream >> kibibytes) {
      limits.push_back({kibibytes * 1024, "MemAvailable in " + file.string()});
    }
  }
}

// A group is also bound by the limits of the groups above it.
void AddGroupLimits(const path& mount, path group, const char* file_name,
                    std::vector<MemoryLimit>& limits) {
  while (true) {
    const path file = mount / group / file_name;
    int64_t bytes = 0;
    if (std::ifstream(file) >> bytes) limits.push_back({bytes, "cgroup limit " + file.string()});
    if (group.empty()) return;
    group = group.parent_path();
  }
}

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
    if (place.mesh < 0) continue;
    ++needs.devices;
    if (!gpu_hosts[place.host]) bytes += static_cast<double>(ArenaBytes(plan.meshes(place.mesh)));
  }
  needs.memory_bytes = static_cast<int64_t>(std::min(bytes, kMostBytes));
  return needs;
}

std::optional<MemoryLimit> FindMemoryLimit(const path& root) {
  std::vector<MemoryLimit> limits;
  AddAvailableMemory(root / "proc/meminfo", limits);
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // "NUMBER:CONTROLLERS:PATH", where version 2 names no controller.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const path group = path(fields[2]).relative_path();
    if (fields[1].empty()) {
      AddGroupLimits(root / "sys/fs/cgroup", group, "memory.max", limits);
    } else if (fields[1] == "memory") {
      AddGroupLimits(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes", limits);
    }
  }
  if (limits.empty()) return std::nullopt;
  return std::ranges::min(limits, {}, &MemoryLimit::bytes);
}

absl::Status CheckFitsThisMachine(const MachineNeeds& needs) {
  if (needs.hosts > kMaxLocalHosts || needs.devices > kMaxLocalDevices) {
    return InvalidArgument("the plan has ", Plural(needs.hosts, "host"), " and ",
                           Plural(needs.devices, "device"), ", and one machine runs at most ",
                           kMaxLocalHosts, " hosts and ", kMaxLocalDevices,
                           " devices; compile for a smaller mesh");
  }
  const std::optional<MemoryLimit> limit = FindMemoryLimit();
  if (limit && needs.memory_bytes > limit->bytes) {
    return InvalidArgument("the plan needs ", FormatBytes(needs.memory_bytes),
                           " of memory, and this machine offers ", FormatBytes(limit->bytes), " (",
                           limit->source, "); use more microbatches, a smaller batch or fewer ",
                           "devices in a stage");
  }
  return CheckDescriptors(needs.hosts, needs.devices);
}

}  // namespace pipeshard
