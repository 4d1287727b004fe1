// Workers on other hosts, each started by a command that runs its keeper there.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/launcher/providers/worker_setup.h"
#include "pipeshard/launcher/workers.h"

namespace pipeshard {

struct RemoteHost {
  std::string label;                 // For messages.
  std::string name;                  // What its certificate must name, without an interface.
  std::string ip;                    // To listen on. Empty for that of the ssh connection.
  std::vector<std::string> command;  // It passes its input to the keeper, and the output back.
  bool command_detaches = false;     // As in WatchedProcess.
};

// What differs between ssh and Slurm.
class RemoteHostSource {
 public:
  virtual ~RemoteHostSource() = default;

  // Such as "ssh".
  virtual const char* tool() const = 0;
  // Whether a signal to one host's keeper is meant for the whole job, and not for that host.
  virtual bool signals_whole_jobs() const = 0;
  // One for each of the plan's hosts. They can be used for as long as this object lives.
  virtual absl::StatusOr<std::vector<RemoteHost>> Obtain(const proto::Plan& plan,
                                                         const WaitLimits& limits) = 0;
};

// `program` is this machine's `pipeshard`. Neither starts anything yet.
absl::StatusOr<std::unique_ptr<RemoteHostSource>> CreateSshSource(const SshHosts& hosts,
                                                                  const std::string& program);
absl::StatusOr<std::unique_ptr<RemoteHostSource>> CreateSlurmSource(const SlurmNodes& nodes,
                                                                    const std::string& program);

std::unique_ptr<WorkerProvider> CreateRemoteProvider(std::unique_ptr<RemoteHostSource> source,
                                                     WorkerSetup setup, std::string interface);

// Refuses a word that `tool` would take for its host or its command.
absl::Status CheckAreOptions(const char* tool, const std::vector<std::string>& words);

}  // namespace pipeshard
