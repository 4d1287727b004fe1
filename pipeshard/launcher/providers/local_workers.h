// Workers as child processes on this machine, and what they and their parent agree on.
#pragma once

#include <string>
#include <utility>

#include "pipeshard/launcher/process/worker_program.h"
#include "pipeshard/launcher/providers/job_secrets.h"
#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/launcher/providers/worker_setup.h"

namespace pipeshard {

class ChildProcess;

// If set, the worker exits when its standard input ends. The launcher holds the other end of that
// pipe, so even a launcher that is killed leaves no worker.
inline constexpr const char* kExitWithInputVariable = "PIPESHARD_EXIT_WITH_STDIN";
// A worker's first line on standard output is this, followed by its address.
inline constexpr const char* kListeningPrefix = "listening on ";

std::string RandomToken();

// For a thread of a child process. It holds nothing that outlives its job, so there is nothing to
// wait for.
[[noreturn]] void ExitWhenInputEnds();

// A child's first line, as the address that it listens on.
absl::StatusOr<std::string> ReadListeningAddress(ChildProcess& worker, const std::string& program,
                                                 const WaitLimits& limits);

class LocalWorkerProvider final : public WorkerProvider {
 public:
  explicit LocalWorkerProvider(const std::string& program, WorkerSetup setup = {})
      : program_(WorkerProgram(program)), setup_(std::move(setup)) {}

  absl::StatusOr<std::unique_ptr<WorkerLease>> Acquire(const proto::Plan& plan,
                                                       const WaitLimits& limits) override;
  absl::StatusOr<std::vector<int>> FindRemainingHosts(const WaitLimits& limits) override;

 private:
  std::string program_;
  WorkerSetup setup_;
  int hosts_ = 0;
};

}  // namespace pipeshard
