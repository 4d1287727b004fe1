#include "pipeshard/launcher/providers/slurm_request.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

struct NodeNeeds {
  int cpus = 0;
  int gpus = 0;
  int64_t mebibytes = 0;
};

NodeNeeds NeedsOfFullestNode(const proto::Plan& plan) {
  // Estimates of what a worker takes beside its arenas: its code, rows in flight and the pieces of
  // a checkpoint; and for each GPU, the libraries and the staging buffers.
  constexpr double kWorkerMebibytes = 1024;
  constexpr double kMebibytesPerGpu = 4096;
  constexpr double kArenaMargin = 1.1;
  // For the device's thread, NCCL's proxies, and the threads of gRPC and the driver.
  constexpr int kCpusPerGpu = 4;
  const std::vector<bool> gpu_hosts = GpuHosts(plan);
  std::vector<double> mebibytes(gpu_hosts.size(), kWorkerMebibytes);
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (!place.mesh.valid()) continue;
    const double arenas = static_cast<double>(ArenaBytes(MeshOf(plan, place.mesh))) / (1 << 20);
    mebibytes[place.host] += gpu_hosts[place.host] ? kMebibytesPerGpu : kArenaMargin * arenas;
  }
  NodeNeeds needs = {.mebibytes = std::llround(std::ceil(std::ranges::max(mebibytes)))};
  for (int host = 0; host < plan.devices_per_host_size(); ++host) {
    const int devices = plan.devices_per_host(host);
    needs.cpus = std::max(needs.cpus, devices * (gpu_hosts[host] ? kCpusPerGpu : 1));
    if (gpu_hosts[host]) needs.gpus = std::max(needs.gpus, devices);
  }
  return needs;
}

bool HasOption(const SlurmNodes& nodes, std::initializer_list<const char*> prefixes) {
  return std::ranges::any_of(prefixes, [&](const char* prefix) {
    return std::ranges::any_of(
        nodes.options, [&](const std::string& word) { return absl::StartsWith(word, prefix); });
  });
}

}  // namespace

// Of two values for one option salloc takes the last, but it refuses two ways to say one thing.
std::vector<std::string> SlurmRequest(const proto::Plan& plan, const SlurmNodes& nodes) {
  const NodeNeeds needs = NeedsOfFullestNode(plan);
  std::vector<std::string> words = {"--job-name=pipeshard", "--no-kill", "--wait-all-nodes=1",
                                    absl::StrCat("--nodes=", plan.devices_per_host_size()),
                                    "--ntasks-per-node=1"};
  const auto add = [&words](const char* option, const std::string& value) {
    if (!value.empty()) words.push_back(option + value);
  };
  if (!HasOption(nodes, {"--cpus-per-gpu"})) add("--cpus-per-task=", absl::StrCat(needs.cpus));
  if (!HasOption(nodes, {"--mem-per-"})) add("--mem=", absl::StrCat(needs.mebibytes, "M"));
  const bool asks_for_gpus = needs.gpus > 0 && !HasOption(nodes, {"--gres=gpu", "--gpus", "-G"});
  add("--gpus-per-node=",
      nodes.gpus.empty() && asks_for_gpus ? absl::StrCat(needs.gpus) : nodes.gpus);
  add("--partition=", nodes.partition);
  add("--account=", nodes.account);
  add("--time=", nodes.time);
  words.insert(words.end(), nodes.options.begin(), nodes.options.end());
  return words;
}

}  // namespace pipeshard
