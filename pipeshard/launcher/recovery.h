#pragma once

#include <memory>
#include <vector>

#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/providers/worker_provider.h"

namespace pipeshard {

class PhysicalMeshGroup;

// What lasts through all of a job's attempts: its options, its name and its source of workers.
class Attempts {
 public:
  // It starts and calls nothing.
  static absl::StatusOr<std::unique_ptr<Attempts>> Create(const LaunchOptions& options);

  const LaunchOptions& options() const { return options_; }

  // Gets workers, under a number that none has seen. This object must outlive the group.
  absl::StatusOr<std::unique_ptr<PhysicalMeshGroup>> FormGroup(const proto::Plan& plan);
  // Once the group of `last` is gone: that plan if all its hosts remain, or else a new one. A host
  // does not remain if `failure` shows that it could not connect to its peers.
  absl::StatusOr<Plan> PlanNext(const Plan& last, const absl::Status& failure,
                                const Recompiler& recompile);

 private:
  Attempts(LaunchOptions options, std::unique_ptr<WorkerProvider> provider);

  WaitLimits limits() const { return {options_.timeout_seconds, options_.cancel}; }

  const LaunchOptions options_;
  const std::unique_ptr<WorkerProvider> provider_;
  Attempt latest_;
};

}  // namespace pipeshard
