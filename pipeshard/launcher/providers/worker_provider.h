// Where workers come from. A provider hides how they are started or found.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/launcher/process/waits.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {
namespace proto {
class Plan;
}

struct Endpoint {
  std::string address;
  Secrets secrets;
};

// A worker for each host of a plan, held for as long as this object lives. Thread-safe.
class WorkerLease {
 public:
  virtual ~WorkerLease() = default;

  // By host.
  virtual std::vector<Endpoint> endpoints() const = 0;
  // Whether the devices outnumber the cores that they run on.
  virtual bool cores_are_shared() const = 0;
  // The GPU of each of a host's devices, among those that its worker sees; none for CPUs.
  virtual std::vector<int> gpus(int host) const = 0;
  // The same for CPU devices that keep to cores; see LoadPlanRequest.
  virtual std::vector<int> cores(int /*host*/) const { return {}; }
  // What a person should know about these workers.
  virtual std::vector<std::string> notes() const = 0;
  // Does not block, and does not call the worker.
  virtual std::optional<WorkerFault> FindFault(int host) const = 0;
  // Whether the worker will end soon, and has asked the job to save and leave. It does not block.
  virtual bool IsDraining(int /*host*/) const { return false; }
};

// It lasts for all of a job's attempts, and outlives its leases.
class WorkerProvider {
 public:
  virtual ~WorkerProvider() = default;

  // Returns once every worker listens. A plan that cannot fit is refused before any is started.
  virtual absl::StatusOr<std::unique_ptr<WorkerLease>> Acquire(const proto::Plan& plan,
                                                               const WaitLimits& limits) = 0;
  // After a failure, once the lease is gone: gives lost workers a few seconds to come back, and
  // forgets the hosts that cannot have one. Returns the others, by their numbers in the last plan.
  // The next plan's hosts are those, in order.
  virtual absl::StatusOr<std::vector<int>> FindRemainingHosts(const WaitLimits& limits) = 0;
  // Has the next FindRemainingHosts forget a host that the others cannot reach. Hosts on one
  // machine always reach each other.
  virtual void GiveUp(int /*host*/) {}
};

}  // namespace pipeshard
