#include "pipeshard/launcher/providers/local_workers.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <numeric>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/process/child_process.h"
#include "pipeshard/launcher/process/machine.h"
#include "pipeshard/launcher/providers/gpus.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

using CoresByHost = std::vector<std::vector<int>>;

// Linux tends to wake a thread on its waker's core, which makes two devices take turns. So a job
// that fills this process's cores gives each device its own. A smaller one leaves that to Linux,
// which knows what else is running.
CoresByHost DivideCores(const proto::Plan& plan) {
  CoresByHost cores(plan.devices_per_host_size());
  if (NeedsOf(plan).devices != AllowedCores()) return cores;
  int next = 0;
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (place.mesh.valid()) cores[place.host].push_back(next++);
  }
  return cores;
}

class LocalLease final : public WorkerLease {
 public:
  LocalLease(bool cores_are_shared, CoresByHost cores, GpuAssignment gpus)
      : cores_are_shared_(cores_are_shared), cores_(std::move(cores)), gpus_(std::move(gpus)) {}
  // All are killed before any is waited for, so that none has time to miss its peers.
  ~LocalLease() override {
    for (const auto& child : children_) child->Kill();
  }

  absl::Status Start(const std::string& program, const WorkerSetup& setup, int hosts,
                     const WaitLimits& limits) {
    Secrets secrets = setup.secrets;
    secrets.token = RandomToken();
    std::vector<std::string> command = {program, "worker", "--listen", "127.0.0.1:0"};
    command.insert(command.end(), setup.flags.begin(), setup.flags.end());
    for (int host = 0; host < hosts; ++host) {
      ASSIGN_OR_RETURN(auto child, ChildProcess::Start(command, Variables(host, secrets)));
      children_.push_back(std::move(child));
    }
    for (int host = 0; host < hosts; ++host) {
      ASSIGN_OR_RETURN(std::string address,
                       At(absl::StrCat("the worker of host ", host, " did not start"),
                          ReadListeningAddress(*children_[host], program, limits)));
      endpoints_.push_back({std::move(address), secrets});
    }
    return absl::OkStatus();
  }

  std::vector<Endpoint> endpoints() const override { return endpoints_; }
  bool cores_are_shared() const override { return cores_are_shared_; }
  std::vector<int> gpus(int host) const override { return gpus_.by_host[host]; }
  std::vector<int> cores(int host) const override { return cores_[host]; }
  std::vector<std::string> notes() const override {
    if (!gpus_.is_shared()) return {};
    return {absl::StrCat(std::reduce(gpus_.users.begin(), gpus_.users.end()), " devices share ",
                         Plural(std::ssize(gpus_.users), "GPU"),
                         ", and workers talk through sockets; this suits a test, and is slow")};
  }
  std::optional<WorkerFault> FindFault(int host) const override {
    return children_[host]->FindFault();
  }

 private:
  std::map<std::string, std::string> Variables(int host, const Secrets& secrets) const {
    std::map<std::string, std::string> variables = VariablesOf(secrets);
    variables[kExitWithInputVariable] = "1";
    if (gpus_.by_host[host].empty()) return variables;
    variables["NCCL_SOCKET_IFNAME"] = "lo";
    // NCCL refuses two ranks on one GPU, unless they seem to be on different machines.
    if (gpus_.is_shared()) {
      variables["NCCL_HOSTID"] = absl::StrCat("pipeshard-host-", host);
      variables["NCCL_NET"] = "Socket";
    }
    return variables;
  }

  bool cores_are_shared_;
  CoresByHost cores_;
  GpuAssignment gpus_;
  std::vector<std::unique_ptr<ChildProcess>> children_;
  std::vector<Endpoint> endpoints_;
};

absl::StatusOr<GpuAssignment> TakeGpus(const proto::Plan& plan, const std::string& program,
                                       const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const Cluster cluster, PlannedCluster(plan));
  std::vector<LocalGpu> gpus;
  if (HasGpus(cluster)) {
    ASSIGN_OR_RETURN(gpus, FindGpus(program, limits));
  }
  ASSIGN_OR_RETURN(GpuAssignment assignment, AssignGpus(cluster, gpus));
  RETURN_IF_ERROR(CheckFitsGpus(plan, assignment, gpus));
  return assignment;
}

}  // namespace

std::string RandomToken() {
  std::random_device source("/dev/urandom");
  return absl::StrFormat("%08x%08x%08x%08x", source(), source(), source(), source());
}

// A process that the parent has forked holds the input open too, so the parent is also watched.
void ExitWhenInputEnds() {
  constexpr int kWatchMilliseconds = 250;
  const pid_t parent = getppid();
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  while (getppid() == parent) {
    if (poll(&input, 1, kWatchMilliseconds) <= 0) continue;
    char ignored = 0;
    const ssize_t count = read(STDIN_FILENO, &ignored, 1);
    if (count == 0 || (count < 0 && errno != EINTR)) break;
  }
  _exit(0);
}

absl::StatusOr<std::string> ReadListeningAddress(ChildProcess& worker, const std::string& program,
                                                 const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const std::string line, worker.ReadLine(limits));
  absl::string_view address = line;
  if (absl::ConsumePrefix(&address, kListeningPrefix)) return std::string(address);
  return absl::UnavailableError(
      absl::StrCat(program, " printed '", line, "' in place of its address"));
}

absl::StatusOr<std::unique_ptr<WorkerLease>> LocalWorkerProvider::Acquire(
    const proto::Plan& plan, const WaitLimits& limits) {
  const MachineNeeds needs = NeedsOf(plan);
  RETURN_IF_ERROR(CheckFitsThisMachine(needs));
  hosts_ = needs.hosts;
  ASSIGN_OR_RETURN(GpuAssignment gpus, TakeGpus(plan, program_, limits));
  auto lease = std::make_unique<LocalLease>(needs.devices > UsableCores(), DivideCores(plan),
                                            std::move(gpus));
  RETURN_IF_ERROR(lease->Start(program_, setup_, needs.hosts, limits));
  return lease;
}

absl::StatusOr<std::vector<int>> LocalWorkerProvider::FindRemainingHosts(
    const WaitLimits& /*limits*/) {
  std::vector<int> all(hosts_);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace pipeshard
