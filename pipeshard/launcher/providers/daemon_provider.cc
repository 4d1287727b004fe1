// Workers that were running before the job, and go on after it.
#include <algorithm>
#include <chrono>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/providers/providers.h"
#include "pipeshard/launcher/providers/worker_status.h"
#include "pipeshard/mesh/host_addresses.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {
namespace {

// Only calls tell anything about a daemon, and HeldWorkers makes those.
class DaemonAddresses final : public WorkerLease {
 public:
  explicit DaemonAddresses(std::vector<Endpoint> endpoints) : endpoints_(std::move(endpoints)) {}

  std::vector<Endpoint> endpoints() const override { return endpoints_; }
  bool cores_are_shared() const override { return false; }
  std::vector<int> gpus(int /*host*/) const override { return {}; }
  std::vector<std::string> notes() const override { return {}; }
  std::optional<WorkerFault> FindFault(int /*host*/) const override { return std::nullopt; }

 private:
  const std::vector<Endpoint> endpoints_;
};

class DaemonProvider final : public WorkerProvider {
 public:
  DaemonProvider(Daemons daemons, Secrets secrets)
      : addresses_(std::move(daemons.addresses)), secrets_(std::move(secrets)) {}

  absl::StatusOr<std::unique_ptr<WorkerLease>> Acquire(const proto::Plan& plan,
                                                       const WaitLimits& /*limits*/) override {
    RETURN_IF_ERROR(CheckDaemonAddresses(addresses_));
    if (plan.devices_per_host_size() != std::ssize(addresses_)) {
      return InvalidArgument("the plan is for ", Plural(plan.devices_per_host_size(), "host"),
                             ", and the cluster has ", Plural(std::ssize(addresses_), "daemon"),
                             "; compile it for this cluster");
    }
    std::vector<Endpoint> endpoints;
    for (const std::string& address : addresses_) endpoints.push_back({address, secrets_});
    return std::make_unique<DaemonAddresses>(std::move(endpoints));
  }

  absl::StatusOr<std::vector<int>> FindRemainingHosts(const WaitLimits& limits) override {
    constexpr double kComebackSeconds = 4;
    constexpr std::chrono::milliseconds kPause(100);
    std::vector<int> missing(addresses_.size());
    std::iota(missing.begin(), missing.end(), 0);
    for (const Stopwatch waiting;; std::this_thread::sleep_for(kPause)) {
      missing = FindMissing(missing, limits);
      if (limits.cancelled()) return absl::CancelledError("interrupted while looking for workers");
      if (missing.empty() || waiting.seconds() > kComebackSeconds) break;
    }
    std::set<int> gone = std::exchange(given_up_, {});
    gone.insert(missing.begin(), missing.end());
    if (gone.size() == addresses_.size()) {
      return absl::UnavailableError("none of the job's daemons can take it any more");
    }
    return Forget(gone);
  }

  void GiveUp(int host) override { given_up_.insert(host); }

 private:
  // Those of `hosts` that do not answer, or drain.
  std::vector<int> FindMissing(const std::vector<int>& hosts, const WaitLimits& limits) const {
    constexpr double kAnswerSeconds = 2;
    std::vector<StatusQuestion> questions;
    for (const int host : hosts) questions.push_back({{addresses_[host], secrets_}});
    const auto answers = DescribeWorkers(questions, {kAnswerSeconds, limits.cancel});
    std::vector<int> missing;
    for (size_t i = 0; i < hosts.size(); ++i) {
      if (!answers[i].ok() || answers[i]->is_draining()) missing.push_back(hosts[i]);
    }
    return missing;
  }

  // Returns the other hosts.
  std::vector<int> Forget(const std::set<int>& gone) {
    std::vector<int> remaining;
    std::vector<std::string> addresses;
    for (int host = 0; host < std::ssize(addresses_); ++host) {
      if (gone.contains(host)) continue;
      remaining.push_back(host);
      addresses.push_back(addresses_[host]);
    }
    addresses_ = std::move(addresses);
    return remaining;
  }

  std::vector<std::string> addresses_;
  std::set<int> given_up_;
  const Secrets secrets_;
};

}  // namespace

std::unique_ptr<WorkerProvider> CreateDaemonProvider(Daemons daemons, Secrets secrets) {
  return std::make_unique<DaemonProvider>(std::move(daemons), std::move(secrets));
}

}  // namespace pipeshard
