#include "pipeshard/runtime/collectives/topology.h"

#include <algorithm>
#include <map>

namespace pipeshard {

Topology::Topology(const CommunicatorSpec& spec) : all_{.own = spec.rank} {
  std::map<int, int> numbers;  // Of the labels.
  for (const Member& member : spec.members) {
    const int label = member.island.value_or(member.host);
    const int number = numbers.emplace(label, numbers.size()).first->second;
    islands_.resize(numbers.size());
    host_of_.push_back(member.host);
    island_of_.push_back(number);
    place_of_.push_back(islands_[number].size());
    Add(size(), islands_[number]);
    Add(size(), all_);
  }
  smallest_island_ = std::ranges::min_element(islands_, {}, &Team::size)->size();
  proxies_.resize(std::ranges::max_element(islands_, {}, &Team::size)->size());
  for (size_t place = 0; place < proxies_.size(); ++place) {
    for (const Team& each : islands_) Add(each.ranks[place % each.size()], proxies_[place]);
  }
}

bool Topology::IsOnOneHost(const Team& team) const {
  return std::ranges::all_of(team.ranks,
                             [&](int each) { return host_of_[each] == host_of_[team.ranks[0]]; });
}

void Topology::Add(int member, Team& team) const {
  if (member == rank()) team.own = team.size();
  team.ranks.push_back(member);
}

}  // namespace pipeshard
