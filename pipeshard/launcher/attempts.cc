#include "pipeshard/launcher/attempts.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "pipeshard/base/failure/error_lines.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/control/failure_report.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/launcher/providers/providers.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/plan_source.h"
#include "pipeshard/plan/query/planned_cluster.h"

namespace pipeshard {
namespace {

Cluster KeepHosts(const Cluster& whole, const std::vector<int>& hosts) {
  Cluster part = whole;
  part.devices_per_host.clear();
  part.device_of_host.clear();
  for (const int host : hosts) {
    part.devices_per_host.push_back(whole.devices_per_host[host]);
    if (!whole.device_of_host.empty()) part.device_of_host.push_back(whole.device_of_host[host]);
  }
  return part;
}

// "host 2 is gone", or "hosts 1, 2 are gone".
std::string DescribeGone(int hosts, const std::vector<int>& remaining) {
  std::vector<int> gone;
  for (int host = 0; host < hosts; ++host) {
    if (std::ranges::find(remaining, host) == remaining.end()) gone.push_back(host);
  }
  if (gone.size() == 1) return absl::StrCat("host ", gone.front(), " is gone");
  return absl::StrCat("hosts ", absl::StrJoin(gone, ", "), " are gone");
}

absl::Status CheckReplaces(const proto::Plan& next, const proto::Plan& last,
                           const Cluster& cluster) {
  if (!std::ranges::equal(next.devices_per_host(), cluster.devices_per_host)) {
    return InvalidArgument("the new plan is not for the hosts that remain");
  }
  if (next.batch() != last.batch() || next.model_fingerprint() != last.model_fingerprint()) {
    return InvalidArgument("the new plan has another model or batch size");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Attempts>> Attempts::Create(const LaunchOptions& options) {
  ASSIGN_OR_RETURN(JobSettings settings, JobSettings::Create(options));
  ASSIGN_OR_RETURN(std::unique_ptr<WorkerProvider> provider, CreateProvider(options));
  return std::unique_ptr<Attempts>(new Attempts(options, std::move(settings), std::move(provider)));
}

Attempts::Attempts(LaunchOptions options, JobSettings settings,
                   std::unique_ptr<WorkerProvider> provider)
    : options_(std::move(options)), provider_(std::move(provider)), settings_(std::move(settings)) {
  constexpr size_t kNameBytes = 12;
  latest_.job = RandomToken().substr(0, kNameBytes);
}

absl::StatusOr<std::unique_ptr<PhysicalMeshGroup>> Attempts::FormGroup(const proto::Plan& plan) {
  ++latest_.number;
  return PhysicalMeshGroup::Form(plan, *provider_, limits(),
                                 {.transport = options_.transport,
                                  .is_traced = !options_.trace_file.empty(),
                                  .traces_kernels = options_.traces_kernels,
                                  .attempt = latest_});
}

void Attempts::Tell(Notice kind, const std::string& text) {
  if (options_.log) return options_.log(kind, text);
  untold_.push_back(text);
}

void Attempts::CountRestart(const absl::Status& cause) {
  Tell(Notice::kWarning, std::string(cause.message()));
  Tell(Notice::kNote, absl::StrCat("restart ", ++restarts_, " of ", options_.max_restarts));
}

absl::Status Attempts::WithLimit(const absl::Status& failure) const {
  if (options_.max_restarts == 0 || has_restarts_left()) return failure;
  return WithLine(failure, "--max-restarts ", options_.max_restarts, " is used up");
}

absl::StatusOr<Plan> Attempts::CompileFor(const Plan& last, const Cluster& remaining) {
  const PlanSource* source = PlanAccess::Source(last);
  if (source == nullptr) {
    return absl::UnavailableError(
        "a saved plan needs all of its hosts; `pipeshard train --resume` can go on with fewer");
  }
  Tell(Notice::kNote, "compiling again for the remaining " +
                          Plural(std::ssize(remaining.devices_per_host), "host"));
  return source->CompileFor(remaining,
                            [this](const std::string& text) { Tell(Notice::kWarning, text); });
}

absl::StatusOr<Plan> Attempts::PlanNext(const Plan& last, const absl::Status& failure,
                                        const Recompiler& recompile) {
  const proto::Plan& message = PlanAccess::Message(last);
  for (const int host : HostsCutFromPeers(failure)) provider_->GiveUp(host);
  ASSIGN_OR_RETURN(const std::vector<int> hosts, provider_->FindRemainingHosts(limits()));
  if (std::ssize(hosts) == message.devices_per_host_size()) return last;
  if (hosts.empty()) return absl::UnavailableError("no host remains");
  const std::string gone = DescribeGone(message.devices_per_host_size(), hosts);
  ASSIGN_OR_RETURN(const Cluster whole, PlannedCluster(message));
  const Cluster remaining = KeepHosts(whole, hosts);
  ASSIGN_OR_RETURN(Plan next,
                   At(gone, recompile ? recompile(remaining) : CompileFor(last, remaining)));
  RETURN_IF_ERROR(CheckReplaces(PlanAccess::Message(next), message, remaining));
  return next;
}

}  // namespace pipeshard
