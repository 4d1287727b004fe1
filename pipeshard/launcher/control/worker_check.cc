#include "pipeshard/launcher/control/worker_check.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/providers/gpus.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/rpc/version.h"

namespace pipeshard {
namespace {

struct HostNeeds {
  bool has_gpus = false;
  std::vector<int64_t> device_bytes;  // 0 for an idle one.
  int busy_devices = 0;
  double memory_bytes = 0;  // Without what lies on GPUs. The sum may overflow an integer.
};

std::vector<HostNeeds> NeedsByHost(const proto::Plan& plan) {
  const std::vector<bool> gpu_hosts = GpuHosts(plan);
  std::vector<HostNeeds> hosts(gpu_hosts.size());
  for (const DevicePlace& place : DevicePlaces(plan)) {
    HostNeeds& host = hosts[place.host];
    host.has_gpus = gpu_hosts[place.host];
    host.device_bytes.push_back(!place.mesh.valid() ? 0 : DeviceBytes(MeshOf(plan, place.mesh)));
    if (place.mesh.valid()) ++host.busy_devices;
    if (!host.has_gpus) host.memory_bytes += static_cast<double>(host.device_bytes.back());
  }
  return hosts;
}

std::string FormatSum(double bytes) {
  constexpr double kMostBytes = 0x1p62;
  return FormatBytes(static_cast<int64_t>(std::min(bytes, kMostBytes)));
}

std::string DescribeLimit(const proto::WorkerStatus& status) {
  if (!absl::StartsWith(status.memory_source(), "cgroup")) return "";
  return " under the limit of " + status.memory_source();
}

class WorkerChecker {
 public:
  WorkerChecker(const proto::Plan& plan, const std::vector<WorkerAnswer>& answers)
      : answers_(answers), needs_(NeedsByHost(plan)), settings_(answers.size()) {}

  absl::StatusOr<std::vector<HostSettings>> Run() {
    std::map<std::string, std::vector<int>> machines;
    for (int host = 0; host < std::ssize(answers_); ++host) {
      if (!CheckAnswer(host)) continue;
      needs_[host].has_gpus ? ChooseGpus(host) : CheckCpus(host);
      const WorkerAnswer& answer = answers_[host];
      machines[status(host).machine().empty() ? answer.address : status(host).machine()].push_back(
          host);
    }
    for (const auto& [machine, hosts] : machines) CheckMachine(hosts);
    if (problems_.empty()) return settings_;
    return absl::Status(code_, "the workers cannot run this plan:" + problems_);
  }

 private:
  const proto::WorkerStatus& status(int host) const { return *answers_[host].status; }

  void Report(int host, const absl::Status& problem) {
    absl::StrAppend(&problems_, "\n  host ", host, " (", answers_[host].address,
                    "): ", problem.message());
    const bool is_input = absl::IsInvalidArgument(problem) || absl::IsUnauthenticated(problem);
    if (!is_input && code_ != absl::StatusCode::kUnavailable) code_ = problem.code();
  }

  // Returns whether the host has described itself in a way that this release can read.
  bool CheckAnswer(int host) {
    const WorkerAnswer& answer = answers_[host];
    if (!answer.status.ok()) {
      Report(host, answer.status.status());
      return false;
    }
    if (!answer.lease.ok()) Report(host, answer.lease);
    if (status(host).version() != ReleaseVersion() || status(host).protocol() != kProtocol) {
      Report(host, InvalidArgument("it runs version ", status(host).version(), " (protocol ",
                                   status(host).protocol(), "), and this launcher ",
                                   ReleaseVersion(), " (protocol ", kProtocol, ")"));
    }
    return status(host).protocol() == kProtocol;
  }

  void CheckCpus(int host) {
    const int64_t devices = std::ssize(needs_[host].device_bytes);
    if (status(host).has_cpu_devices() && devices > status(host).cpu_devices()) {
      Report(host, InvalidArgument("the plan needs ", Plural(devices, "CPU device"),
                                   ", and it offers ", status(host).cpu_devices()));
    }
    if (!Fits(needs_[host].memory_bytes, host)) {
      Report(host,
             InvalidArgument("the plan needs ", FormatSum(needs_[host].memory_bytes),
                             " of memory, and it has ", FormatBytes(status(host).free_bytes()),
                             " free", DescribeLimit(status(host))));
    }
  }

  // What is free while another job holds the worker says nothing.
  bool Fits(double bytes, int host) const {
    return !answers_[host].lease.ok() || !status(host).has_free_bytes() ||
           bytes <= static_cast<double>(status(host).free_bytes());
  }

  // Workers that see the same GPUs take different ones, while there are enough.
  void ChooseGpus(int host) {
    settings_[host].gpus = answers_[host].gpus;
    if (!settings_[host].gpus.empty()) return;
    const auto& gpus = status(host).gpus();
    const std::vector<int64_t>& device_bytes = needs_[host].device_bytes;
    std::vector<int> usable;
    for (int gpu = 0; gpu < gpus.size(); ++gpu) {
      if (gpus[gpu].architecture() >= kOldestArchitecture) usable.push_back(gpu);
    }
    if (usable.size() < device_bytes.size()) {
      const std::string& why = status(host).no_gpus();
      return Report(host,
                    InvalidArgument("the plan needs ", Plural(std::ssize(device_bytes), "GPU"),
                                    " of sm_", kOldestArchitecture, " or later, and it has ",
                                    usable.size(), why.empty() ? "" : ": ", why));
    }
    const auto use_of = [&](int gpu) -> GpuUse& {
      return gpu_uses_[{status(host).machine(), gpus[gpu].uuid()}];
    };
    std::ranges::stable_sort(usable, {}, [&](int gpu) { return use_of(gpu).devices; });
    for (size_t device = 0; device < device_bytes.size(); ++device) {
      const int gpu = settings_[host].gpus.emplace_back(usable[device]);
      GpuUse& use = use_of(gpu);
      ++use.devices;
      use.bytes += static_cast<double>(device_bytes[device]);
      if (use.bytes <= static_cast<double>(gpus[gpu].free_bytes())) continue;
      if (!answers_[host].lease.ok()) continue;
      Report(host, InvalidArgument("the plan needs ", FormatSum(use.bytes), " on GPU ", gpu, " (",
                                   gpus[gpu].name(), "), which has ",
                                   FormatBytes(gpus[gpu].free_bytes()), " free"));
    }
  }

  // Each worker may be held to a part of its machine, so the largest figure is the machine's.
  void CheckMachine(const std::vector<int>& hosts) {
    int devices = 0;
    int cores = 0;
    double bytes = 0;
    int64_t free_bytes = 0;
    for (const int host : hosts) {
      devices += needs_[host].busy_devices;
      cores = std::max(cores, status(host).cores());
      bytes += needs_[host].memory_bytes;
      free_bytes = std::max(free_bytes, status(host).free_bytes());
    }
    for (const int host : hosts) {
      settings_[host].cores_are_shared =
          devices > cores || needs_[host].busy_devices > status(host).cores();
    }
    if (hosts.size() == 1) return;
    if (std::ranges::any_of(hosts, [&](int host) { return Fits(bytes, host); })) return;
    absl::StrAppend(&problems_, "\n  hosts ", absl::StrJoin(hosts, ", "),
                    " share a machine: the plan needs ", FormatSum(bytes),
                    " of its memory, and it has ", FormatBytes(free_bytes), " free");
  }

  struct GpuUse {
    int devices = 0;
    double bytes = 0;
  };

  const std::vector<WorkerAnswer>& answers_;
  const std::vector<HostNeeds> needs_;
  std::vector<HostSettings> settings_;
  std::map<std::pair<std::string, std::string>, GpuUse> gpu_uses_;  // By machine and UUID.
  std::string problems_;
  absl::StatusCode code_ = absl::StatusCode::kInvalidArgument;
};

}  // namespace

absl::StatusOr<std::vector<HostSettings>> CheckWorkers(const proto::Plan& plan,
                                                       const std::vector<WorkerAnswer>& answers) {
  return WorkerChecker(plan, answers).Run();
}

}  // namespace pipeshard
