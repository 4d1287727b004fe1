#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "pipeshard/launcher/control/worker_check.h"
#include "pipeshard/launcher/providers/worker_provider.h"

namespace pipeshard {

// A provider's workers, once each has leased its devices to one attempt of a job and has been found
// fit for the plan. The leases are open calls, so they end with this object or with its process.
class HeldWorkers final : public WorkerLease {
 public:
  // The error is that of CheckWorkers.
  static absl::StatusOr<std::unique_ptr<HeldWorkers>> Take(std::unique_ptr<WorkerLease> workers,
                                                           const proto::Plan& plan,
                                                           const Attempt& attempt,
                                                           const WaitLimits& limits);
  ~HeldWorkers() override;

  std::vector<Endpoint> endpoints() const override { return workers_->endpoints(); }
  bool cores_are_shared() const override;
  std::vector<int> gpus(int host) const override { return settings_[host].gpus; }
  std::vector<int> cores(int host) const override { return workers_->cores(host); }
  std::vector<std::string> notes() const override { return workers_->notes(); }
  // What the provider knows, or else that the lease has broken.
  std::optional<WorkerFault> FindFault(int host) const override;
  bool IsDraining(int host) const override;

 private:
  mutable std::mutex fault_mutex_;  // A checkpoint's thread asks too.
  class Calls;
  HeldWorkers(std::unique_ptr<WorkerLease> workers, const Attempt& attempt);

  std::vector<WorkerAnswer> Ask(const proto::Plan& plan, const Attempt& attempt,
                                const WaitLimits& limits) const;

  // Workers that the job has started end before their leases, so that none misses its peers.
  std::unique_ptr<Calls> calls_;
  std::unique_ptr<WorkerLease> workers_;
  std::vector<HostSettings> settings_;
};

}  // namespace pipeshard
