#include "pipeshard/runtime/algorithms/topology.h"

#include <algorithm>
#include <map>
#include <utility>

namespace pipeshard {

Topology::Topology(const CommunicatorSpec& spec) : Topology(spec, /*only_carriers=*/false) {
  if (std::ranges::count(spec.members, true, &Member::is_gpu) > 1) {
    carriers_.reset(new Topology(spec, /*only_carriers=*/true));
  }
}

Topology::Topology(const CommunicatorSpec& spec, bool only_carriers)
    : rank_(spec.rank), island_of_(spec.members.size()), place_of_(spec.members.size()) {
  bool has_gpu = false;
  std::map<int, int> numbers;  // Of the labels.
  for (int each = 0; each < std::ssize(spec.members); ++each) {
    const Member& member = spec.members[each];
    host_of_.push_back(member.host);
    if (only_carriers && member.is_gpu && std::exchange(has_gpu, true)) continue;
    const int label = member.island.value_or(member.host);
    const int number = numbers.emplace(label, numbers.size()).first->second;
    islands_.resize(numbers.size());
    island_of_[each] = number;
    place_of_[each] = islands_[number].size();
    Add(each, islands_[number]);
    Add(each, all_);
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
