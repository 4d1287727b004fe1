#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

// The address of each host of a cluster file; none if it gives none. A plan never holds them.
absl::StatusOr<std::vector<std::string>> LoadHostAddresses(const std::string& path);

// As PrintCluster, with the hosts' addresses if there are any.
std::string PrintClusterAt(const Cluster& cluster, const std::vector<std::string>& addresses);

// Each must be HOST:PORT, with an IPv6 address in brackets, and no two alike. It resolves no name.
absl::Status CheckDaemonAddresses(const std::vector<std::string>& addresses);

}  // namespace pipeshard
