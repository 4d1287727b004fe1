#include "pipeshard/cli/common/hardware.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/launcher/providers/gpus.h"
#include "pipeshard/mesh/cluster_file.h"

namespace pipeshard::cli {
namespace {

std::vector<DeviceSpec*> SpecsOf(Cluster& cluster) {
  if (cluster.device_of_host.empty()) return {&cluster.device};
  std::vector<DeviceSpec*> specs;
  specs.reserve(cluster.device_of_host.size());
  for (DeviceSpec& spec : cluster.device_of_host) specs.push_back(&spec);
  return specs;
}

absl::StatusOr<Cluster> NamedCluster(const HardwareFlags& flags) {
  if (!flags.cluster.empty()) {
    if (!flags.mesh && flags.device.empty()) return LoadCluster(flags.cluster);
    return InvalidArgument("--cluster and ", flags.mesh ? "--mesh" : "--device",
                           " conflict, since the file already names the hosts and their devices");
  }
  const std::string kind = flags.device.empty() ? "cpu" : flags.device;
  if (kind != "cpu" && kind != kAnyGpu && !flags.mesh) {
    return InvalidArgument("--device ", kind, " needs --mesh, such as --mesh 2x8 for two hosts of ",
                           "eight");
  }
  const VirtualMesh::LocalShape shape = flags.mesh.value_or(
      VirtualMesh::LocalShape{.hosts = 1, .devices_per_host = kind == kAnyGpu ? 1 : UsableCores()});
  RETURN_IF_ERROR(At("--mesh", VirtualMesh::Local(shape).status()));
  return PresetCluster(kind, shape.hosts, shape.devices_per_host);
}

// Free memory changes by the minute, and a plan should not: this takes few values an octave.
int64_t RoundDownCoarsely(int64_t bytes, int values) {
  constexpr int64_t kLeastShare = int64_t{1} << 20;
  bytes = std::max(bytes, kLeastShare);
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / values);
  return bytes / step * step;
}

HardwareFlags NearestPreset(HardwareFlags flags, const std::vector<LocalGpu>& gpus) {
  constexpr int kHopper = 90;
  flags.device = gpus[0].architecture >= kHopper ? "h100-80gb" : "a100-80gb";
  if (!flags.mesh) flags.mesh = {.hosts = 1, .devices_per_host = static_cast<int>(gpus.size())};
  return flags;
}

// The least that any device is left with.
int64_t ShareOfGpus(const GpuAssignment& assignment, const std::vector<LocalGpu>& gpus) {
  // For a worker's context, its libraries' code and NCCL's buffers; at most a quarter.
  constexpr int64_t kReservedBytes = int64_t{3} << 30;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (size_t gpu = 0; gpu < gpus.size(); ++gpu) {
    if (assignment.users[gpu] == 0) continue;
    const int64_t share = gpus[gpu].free_bytes / assignment.users[gpu];
    least = std::min(least, share - std::min(kReservedBytes, share / 4));
  }
  return RoundDownCoarsely(least, /*values=*/32);
}

}  // namespace

absl::StatusOr<Cluster> DescribeCluster(const HardwareFlags& flags) {
  ASSIGN_OR_RETURN(Cluster cluster, NamedCluster(flags));
  if (flags.network_gbps) cluster.between_hosts.bytes_per_second = *flags.network_gbps * 1e9 / 8;
  if (flags.device_memory) {
    for (DeviceSpec* spec : SpecsOf(cluster)) spec->memory_bytes = *flags.device_memory;
  }
  return cluster;
}

absl::StatusOr<Cluster> DescribeLocalCluster(const HardwareFlags& flags, const std::string& program,
                                             const WaitLimits& limits) {
  ASSIGN_OR_RETURN(Cluster cluster, DescribeCluster(flags));
  if (!HasGpus(cluster)) return cluster;
  ASSIGN_OR_RETURN(const auto gpus, FindGpus(program, limits));
  if (flags.device == kAnyGpu) {
    ASSIGN_OR_RETURN(cluster, DescribeCluster(NearestPreset(flags, gpus)));
    cluster.device.kind = kAnyGpu;
    cluster.device.memory_bytes = flags.device_memory.value_or(0);
  }
  ASSIGN_OR_RETURN(const GpuAssignment assignment, AssignGpus(cluster, gpus));
  if (flags.device_memory) return cluster;
  const int64_t share = ShareOfGpus(assignment, gpus);
  for (DeviceSpec* spec : SpecsOf(cluster)) {
    if (spec->is_cpu()) continue;
    spec->memory_bytes = spec->memory_bytes == 0 ? share : std::min(spec->memory_bytes, share);
  }
  return cluster;
}

int CountCpus(const Cluster& cluster) {
  int count = 0;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    if (cluster.DeviceOf(host).is_cpu()) count += cluster.devices_per_host[host];
  }
  return count;
}

std::optional<int64_t> ShareThisMachine(Cluster& cluster) {
  constexpr int64_t kHostBytes = int64_t{32} << 20;  // A worker's own memory, and rows in flight.
  std::vector<DeviceSpec*> unstated = SpecsOf(cluster);
  std::erase_if(unstated,
                [](const DeviceSpec* spec) { return !spec->is_cpu() || spec->memory_bytes > 0; });
  const FreeMemory room = FindFreeMemory();
  if (unstated.empty() || !room.is_known()) return std::nullopt;
  const std::vector<int>& hosts = cluster.devices_per_host;
  // A tenth is left for the launcher and for what other programs take before the workers start.
  const int64_t offered = room.bytes / 10 * 9 - std::ssize(hosts) * kHostBytes;
  const int64_t share = RoundDownCoarsely(offered / CountCpus(cluster), /*values=*/4);
  for (DeviceSpec* spec : unstated) spec->memory_bytes = share;
  return share;
}

}  // namespace pipeshard::cli
