#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/rpc/caller.h"
#include "pipeshard/runtime/collectives.h"

namespace pipeshard::collectives::internal {

// What a process tells the others about itself.
struct RankInfo {
  std::string host;
  std::optional<int> island;
  std::string network_address;
};

// One process's side of the meetings at rank 0's address.
class Rendezvous {
 public:
  static absl::StatusOr<std::unique_ptr<Rendezvous>> Open(const ProcessOptions& options,
                                                          const Secrets& secrets);
  virtual ~Rendezvous() = default;

  // Returns every rank's info once all have called it as often, or names those that have not.
  virtual absl::StatusOr<std::vector<RankInfo>> Meet(const RankInfo& own) = 0;
};

}  // namespace pipeshard::collectives::internal
