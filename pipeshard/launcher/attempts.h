#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "pipeshard/launcher/job_settings.h"
#include "pipeshard/launcher/providers/worker_provider.h"

namespace pipeshard {

class PhysicalMeshGroup;

// What lasts through all of a job's attempts: its options, its name, its source of workers, and
// its count of restarts.
class Attempts {
 public:
  // It starts and calls nothing.
  static absl::StatusOr<std::unique_ptr<Attempts>> Create(const LaunchOptions& options);

  const LaunchOptions& options() const { return options_; }
  JobSettings& settings() { return settings_; }
  std::optional<SavedCheckpoint>& checkpoint() { return checkpoint_; }

  void Tell(Notice kind, const std::string& text);
  // What it was told without a log, since the last call.
  std::vector<std::string> TakeUntold() { return std::exchange(untold_, {}); }

  bool has_restarts_left() const { return restarts_ < options_.max_restarts; }
  // Uses one, and tells why.
  void CountRestart(const absl::Status& cause);
  // For a job that could recover: the error, with a line on the limit if that is used up.
  absl::Status WithLimit(const absl::Status& failure) const;

  // Gets workers, under a number that none has seen. This object must outlive the group.
  absl::StatusOr<std::unique_ptr<PhysicalMeshGroup>> FormGroup(const proto::Plan& plan);
  // Once the group of `last` is gone: that plan if all its hosts remain, or else a new one. A host
  // does not remain if `failure` shows that it could not connect to its peers.
  absl::StatusOr<Plan> PlanNext(const Plan& last, const absl::Status& failure,
                                const Recompiler& recompile);

 private:
  Attempts(LaunchOptions options, JobSettings settings, std::unique_ptr<WorkerProvider> provider);

  absl::StatusOr<Plan> CompileFor(const Plan& last, const Cluster& remaining);
  WaitLimits limits() const { return {options_.timeout_seconds, options_.cancel}; }

  const LaunchOptions options_;
  const std::unique_ptr<WorkerProvider> provider_;
  JobSettings settings_;
  Attempt latest_;
  int restarts_ = 0;
  std::optional<SavedCheckpoint> checkpoint_;
  std::vector<std::string> untold_;
};

}  // namespace pipeshard
