#include "pipeshard/launcher/providers/gpus.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/process/child_process.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

absl::StatusOr<std::vector<LocalGpu>> ReadGpus(const nlohmann::json& status) {
  std::vector<LocalGpu> gpus;
  for (const nlohmann::json& gpu : status.at("gpus")) {
    gpus.push_back({gpu.at("name"), gpu.at("architecture"), gpu.at("free_bytes")});
  }
  if (!gpus.empty()) return gpus;
  return InvalidArgument("cannot run on GPUs: ", status.at("no_gpus").get<std::string>());
}

}  // namespace

absl::StatusOr<std::vector<LocalGpu>> FindGpus(const std::string& program,
                                               const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const auto child, ChildProcess::Start({program, "status", "--json"}, {}));
  ASSIGN_OR_RETURN(const std::string line,
                   At("the process that lists the GPUs", child->ReadLine(limits)));
  try {
    return ReadGpus(nlohmann::json::parse(line));
  } catch (const nlohmann::json::exception&) {
    return absl::UnavailableError(
        absl::StrCat(program, " printed '", line, "' in place of this machine's status"));
  }
}

bool HasGpus(const Cluster& cluster) {
  if (cluster.device_of_host.empty()) return !cluster.device.is_cpu();
  return !std::ranges::all_of(cluster.device_of_host, &DeviceSpec::is_cpu);
}

bool GpuAssignment::is_shared() const {
  return std::ranges::any_of(users, [](int count) { return count > 1; });
}

absl::StatusOr<GpuAssignment> AssignGpus(const Cluster& cluster,
                                         const std::vector<LocalGpu>& gpus) {
  const int count = static_cast<int>(gpus.size());
  GpuAssignment assignment = {.users = std::vector<int>(count)};
  int next = 0;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    std::vector<int>& own = assignment.by_host.emplace_back();
    if (cluster.DeviceOf(host).is_cpu()) continue;
    const int devices = cluster.devices_per_host[host];
    if (devices > count) {
      return InvalidArgument("host ", host, " needs ", Plural(devices, "GPU"),
                             ", and this machine shows ", count,
                             "; only devices of different hosts can share one");
    }
    for (int device = 0; device < devices; ++device, next = (next + 1) % count) {
      if (gpus[next].architecture < kOldestArchitecture) {
        return InvalidArgument("GPU ", next, " (", gpus[next].name, ") is sm_",
                               gpus[next].architecture, ", and the CUDA back end needs sm_",
                               kOldestArchitecture, " or later");
      }
      own.push_back(next);
      ++assignment.users[next];
    }
  }
  return assignment;
}

absl::Status CheckFitsGpus(const proto::Plan& plan, const GpuAssignment& assignment,
                           const std::vector<LocalGpu>& gpus) {
  std::vector<int64_t> used(gpus.size());
  std::vector<size_t> seen(assignment.by_host.size());
  for (const DevicePlace& place : DevicePlaces(plan)) {
    const std::vector<int>& own = assignment.by_host[place.host];
    if (own.empty()) continue;
    const int gpu = own[seen[place.host]++];
    if (place.mesh.valid()) used[gpu] += DeviceBytes(MeshOf(plan, place.mesh));
    if (used[gpu] <= gpus[gpu].free_bytes) continue;
    return InvalidArgument("the plan needs at least ", FormatBytes(used[gpu]), " on GPU ", gpu,
                           " (", gpus[gpu].name, "), which has ", FormatBytes(gpus[gpu].free_bytes),
                           " free; compile it with a smaller --device-memory");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
