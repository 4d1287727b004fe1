#pragma once

#include <memory>
#include <vector>

#include "pipeshard/runtime/communicator.h"

namespace pipeshard {

// Ranks that take a step together.
struct Team {
  std::vector<int> ranks;
  int own = -1;  // This rank's place among them, if it has one.

  int size() const { return static_cast<int>(ranks.size()); }
};

// A communicator's islands, as one rank sees them. For the data of a rank, each island has one
// member that stands for it: its proxy, which on the rank's own island is the rank itself.
class Topology {
 public:
  explicit Topology(const CommunicatorSpec& spec);

  // The ranks that take part in an all-reduce: of the GPUs only the first, which carries what they
  // have reduced among themselves. Any other GPU has no place in its all(), and may ask no more.
  const Topology& carriers() const { return carriers_ == nullptr ? *this : *carriers_; }

  int rank() const { return rank_; }
  int size() const { return all_.size(); }
  const Team& all() const { return all_; }
  const Team& island() const { return islands_[island_of_[rank()]]; }

  // Whether there are several islands, and one of them has several ranks.
  bool has_levels() const { return islands_.size() > 1 && std::ssize(islands_) < size(); }
  int smallest_island() const { return smallest_island_; }
  bool IsOnOneHost(const Team& team) const;

  int IslandOf(int rank) const { return island_of_[rank]; }
  // The place of a rank's proxy in island().
  int ProxyOf(int rank) const { return place_of_[rank] % island().size(); }
  // A rank's proxies, by island.
  const Team& ProxiesOf(int rank) const { return proxies_[place_of_[rank]]; }

 private:
  Topology(const CommunicatorSpec& spec, bool only_carriers);
  void Add(int rank, Team& team) const;

  int rank_;
  Team all_;
  std::vector<Team> islands_;
  std::vector<Team> proxies_;  // By place in an island.
  std::vector<int> host_of_;
  std::vector<int> island_of_;
  std::vector<int> place_of_;
  int smallest_island_ = 0;
  std::unique_ptr<const Topology> carriers_;  // Null if all ranks are.
};

}  // namespace pipeshard
