#include "pipeshard/launcher/cli/hardware.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "pipeshard/base/cores.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/machine.h"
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
  if (kind != "cpu" && !flags.mesh) {
    return InvalidArgument("--device ", kind, " needs --mesh, such as --mesh 2x8 for two hosts of ",
                           "eight");
  }
  const VirtualMesh::LocalShape shape =
      flags.mesh.value_or(VirtualMesh::LocalShape{.hosts = 1, .devices_per_host = UsableCores()});
  RETURN_IF_ERROR(At("--mesh", VirtualMesh::Local(shape).status()));
  return PresetCluster(kind, shape.hosts, shape.devices_per_host);
}

// Free memory changes by the minute, and a plan should not: this takes four values an octave.
int64_t RoundDownCoarsely(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 4);
  return bytes / step * step;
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

absl::Status CheckRunnable(const Cluster& cluster) {
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    if (cluster.DeviceOf(host).is_cpu()) continue;
    return InvalidArgument("there is no back end for ", cluster.DeviceOf(host).kind,
                           " devices: plans for them can be compiled and explained, but only ",
                           "plans for --device cpu run");
  }
  return absl::OkStatus();
}

std::optional<int64_t> ShareThisMachine(Cluster& cluster) {
  constexpr int64_t kHostBytes = int64_t{32} << 20;  // A worker's own memory, and rows in flight.
  constexpr int64_t kLeastShare = int64_t{1} << 20;
  std::vector<DeviceSpec*> unstated = SpecsOf(cluster);
  std::erase_if(unstated, [](const DeviceSpec* spec) { return spec->memory_bytes > 0; });
  const std::optional<MemoryLimit> limit = FindMemoryLimit();
  if (unstated.empty() || !limit) return std::nullopt;
  const std::vector<int>& hosts = cluster.devices_per_host;
  // A tenth is left for the launcher and for what other programs take before the workers start.
  const int64_t offered = limit->bytes / 10 * 9 - std::ssize(hosts) * kHostBytes;
  const int64_t share = RoundDownCoarsely(
      std::max(kLeastShare, offered / std::accumulate(hosts.begin(), hosts.end(), int64_t{0})));
  for (DeviceSpec* spec : unstated) spec->memory_bytes = share;
  return share;
}

}  // namespace pipeshard::cli
