// What `pipeshard status` shows of a cluster's daemons.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

struct ClusterStatus {
  std::string words;
  std::string json;
  int silent_hosts = 0;  // Those that gave no status. Both texts say why.
};

absl::StatusOr<ClusterStatus> AskDaemons(const std::vector<std::string>& addresses,
                                         const Secrets& secrets);

}  // namespace pipeshard
