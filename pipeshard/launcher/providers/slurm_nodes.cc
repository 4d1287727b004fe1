// Hosts from Slurm: an allocation, and a step of srun on each of its nodes.
#include <netdb.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <map>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/process/watched_process.h"
#include "pipeshard/launcher/providers/remote_workers.h"
#include "pipeshard/launcher/providers/slurm_request.h"
#include "pipeshard/launcher/providers/worker_keeper.h"
#include "pipeshard/plan/query/planned_cluster.h"

namespace pipeshard {
namespace {

constexpr std::chrono::milliseconds kSlurmPoll(20);
constexpr const char* kGrantedReport = "granted";

// Runs its arguments as an orphan. Slurm signals a batch script's descendants, and on SIGTERM srun
// kills its task, which must still save. It would also take these variables as its own options.
constexpr const char* kRunAsOrphan =
    R"(unset SLURM_LABELIO SLURM_UNBUFFEREDIO; exec 3<&0; "$@" <&3 3<&- &)";

struct Allocation {
  std::string job;
  std::string nodes;       // Such as "n[1-4]".
  std::string total_gpus;  // If it has asked for them so, and not for each node.
};

Allocation EnclosingAllocation() {
  const auto read = [](const char* name) {
    return std::string(absl::NullSafeStringView(std::getenv(name)));
  };
  return {read("SLURM_JOB_ID"), read("SLURM_JOB_NODELIST"), read("SLURM_GPUS")};
}

absl::StatusOr<std::string> ResolveNodeAddress(const std::string& name) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  std::array<char, NI_MAXHOST> ip = {};
  int error = getaddrinfo(name.c_str(), nullptr, &hints, &found);
  if (error == 0) {
    error = getnameinfo(found->ai_addr, found->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                        NI_NUMERICHOST);
    freeaddrinfo(found);
  }
  if (error == 0) return std::string(ip.data());
  return absl::UnavailableError(absl::StrCat("cannot resolve the node address '", name,
                                             "': ", gai_strerror(error), "; use --interface"));
}

// With the label and the name of each.
absl::StatusOr<std::vector<RemoteHost>> ListNodes(const std::string& nodes,
                                                  const WaitLimits& limits) {
  ASSIGN_OR_RETURN(
      const auto scontrol,
      WatchedProcess::Start({"scontrol", "--all", "--oneliner", "show", "node", nodes}, {}));
  for (const Stopwatch waiting; !scontrol->has_ended(); std::this_thread::sleep_for(kSlurmPoll)) {
    if (limits.cancelled()) return absl::CancelledError("interrupted");
    if (waiting.seconds() < limits.timeout_seconds) continue;
    return absl::DeadlineExceededError(absl::StrCat("scontrol did not list the nodes within ",
                                                    limits.timeout_seconds, " s",
                                                    scontrol->QuoteWords()));
  }
  std::vector<RemoteHost> hosts;
  for (const std::string& line : scontrol->words()) {
    if (!absl::StartsWith(line, "NodeName=")) continue;
    std::map<std::string, std::string> fields;
    for (const absl::string_view word : absl::StrSplit(line, ' ')) {
      const std::pair<std::string, std::string> field =
          absl::StrSplit(word, absl::MaxSplits('=', 1));
      fields.insert(field);
    }
    hosts.push_back({.label = fields["NodeName"], .name = fields["NodeAddr"]});
  }
  if (!hosts.empty()) return hosts;
  return absl::UnavailableError(
      absl::StrCat("cannot list the nodes '", nodes, "': scontrol ", scontrol->DescribeEnd()));
}

class SlurmSource final : public RemoteHostSource {
 public:
  SlurmSource(SlurmNodes nodes, std::string program)
      : nodes_(std::move(nodes)), program_(std::move(program)) {}

  const char* tool() const override { return "srun"; }
  bool signals_whole_jobs() const override { return true; }

  absl::StatusOr<std::vector<RemoteHost>> Obtain(const proto::Plan& plan,
                                                 const WaitLimits& limits) override {
    Allocation allocation = EnclosingAllocation();
    if (allocation.job.empty()) {
      ASSIGN_OR_RETURN(allocation, Allocate(plan, limits));
    }
    ASSIGN_OR_RETURN(std::vector<RemoteHost> hosts, ListNodes(allocation.nodes, limits));
    const int needed = plan.devices_per_host_size();
    if (std::ssize(hosts) < needed) {
      return InvalidArgument("the plan has ", Plural(needed, "host"), ", and Slurm's job ",
                             allocation.job, " has ", Plural(std::ssize(hosts), "node"),
                             "; ask for --nodes=", needed);
    }
    hosts.resize(needed);
    const std::vector<bool> gpu_hosts = GpuHosts(plan);
    for (int number = 0; number < needed; ++number) {
      RemoteHost& host = hosts[number];
      if (nodes_.interface.empty()) {
        ASSIGN_OR_RETURN(host.ip, ResolveNodeAddress(host.name));
      }
      if (absl::StrContains(host.name, ':')) host.name = "[" + host.name + "]";
      host.command = StepCommand(allocation, host.label,
                                 gpu_hosts[number] ? plan.devices_per_host(number) : 0);
      host.command_detaches = true;
    }
    return hosts;
  }

 private:
  // salloc holds the nodes for as long as its command runs, and that ends with its input.
  absl::StatusOr<Allocation> Allocate(const proto::Plan& plan, const WaitLimits& limits) {
    constexpr double kSecondsToRelease = 30;
    constexpr double kQuietSeconds = 1;
    std::vector<std::string> command = SlurmRequest(plan, nodes_);
    command.insert(command.begin(), "salloc");
    command.insert(command.end(),
                   {"--", "/bin/sh", "-c",
                    absl::StrCat("echo \"", kReportMark, kGrantedReport,
                                 " $SLURM_JOB_ID $SLURM_JOB_NODELIST $SLURM_GPUS\"; exec cat")});
    ASSIGN_OR_RETURN(auto salloc, WatchedProcess::Start(std::move(command),
                                                        {.seconds_to_end = kSecondsToRelease}));
    salloc->TerminateWithInput(true);  // In the queue it reads nothing.
    std::optional<std::string> grant;
    for (const Stopwatch waiting; !grant; std::this_thread::sleep_for(kSlurmPoll)) {
      if (limits.cancelled()) return absl::CancelledError("interrupted in Slurm's queue");
      if (salloc->has_ended()) {
        return absl::UnavailableError("Slurm gave no nodes: salloc " + salloc->DescribeEnd());
      }
      if (waiting.seconds() > kQuietSeconds) salloc->RelayWords("");
      grant = salloc->FindReport(kGrantedReport);
    }
    salloc->TerminateWithInput(false);  // Slurm would record the job as failed.
    salloc->RelayWords("");
    salloc_ = std::move(salloc);
    std::vector<std::string> parts = absl::StrSplit(*grant, ' ');
    parts.resize(3);
    return Allocation{parts[0], parts[1], parts[2]};
  }

  // A step for each node, so that one can fail alone. It gets all that the job has there.
  std::vector<std::string> StepCommand(const Allocation& allocation, const std::string& node,
                                       int gpus) const {
    std::vector<std::string> command = {"/bin/sh", "-c", kRunAsOrphan, "sh", "srun"};
    command.insert(command.end(), {"--jobid=" + allocation.job, "--nodelist=" + node, "--nodes=1",
                                   "--ntasks=1", "--ntasks-per-node=1", "--overlap",
                                   "--cpu-bind=none", "--mpi=none", "--job-name=pipeshard-worker"});
    // The step would ask its one node for the total.
    if (!allocation.total_gpus.empty()) command.push_back(absl::StrCat("--gpus=", gpus));
    command.insert(command.end(), {"--", program_, kKeeperCommand});
    return command;
  }

  const SlurmNodes nodes_;
  const std::string program_;
  std::unique_ptr<WatchedProcess> salloc_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RemoteHostSource>> CreateSlurmSource(const SlurmNodes& nodes,
                                                                    const std::string& program) {
  RETURN_IF_ERROR(CheckAreOptions("salloc", nodes.options));
  const std::string job = EnclosingAllocation().job;
  const bool asks = !nodes.options.empty() ||
                    !(nodes.partition + nodes.account + nodes.time + nodes.gpus).empty();
  if (asks && !job.empty()) {
    return InvalidArgument("this runs inside Slurm's job ", job, ", and asks for no nodes; give ",
                           "the partition, the account, the time, the GPUs and Slurm's other ",
                           "options to sbatch or salloc");
  }
  return std::make_unique<SlurmSource>(nodes, program);
}

}  // namespace pipeshard
