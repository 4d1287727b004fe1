// Where a job's workers come from.
#pragma once

#include <string>
#include <variant>
#include <vector>

namespace pipeshard {

// A child process on this machine for each host.
struct LocalWorkers {};

// Running `pipeshard worker` daemons.
struct Daemons {
  std::vector<std::string> addresses;  // HOST:PORT, for each of the plan's hosts.
};

// Workers that are started, and ended, through ssh.
struct SshHosts {
  std::vector<std::string> destinations;  // [USER@]HOST[:PORT], for each of the plan's hosts.
  std::string program = {};               // On those hosts. By default, its path on this one.
  std::vector<std::string> options = {};  // For ssh, such as {"-i", "key"}.
  // The network interface that workers listen on. By default, that of the ssh connection.
  std::string interface = {};
};

// Workers on nodes from Slurm: those of this process's allocation, or else exactly the plan's,
// which are asked for at the launch and given back at the end. The wait for them has no deadline.
struct SlurmNodes {
  std::string partition = {};
  std::string account = {};
  std::string time = {};
  std::string gpus = {};                  // For --gpus-per-node. By default, the plan's count.
  std::vector<std::string> options = {};  // For salloc, such as {"--qos=high"}.
  std::string interface = {};             // By default, that of the node's address.
};

using Workers = std::variant<LocalWorkers, Daemons, SshHosts, SlurmNodes>;

}  // namespace pipeshard
