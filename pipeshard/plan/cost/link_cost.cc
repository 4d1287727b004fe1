#include "pipeshard/plan/cost/link_cost.h"

#include <algorithm>
#include <bit>

namespace pipeshard {
namespace {

// Of the exchanges that reach all of `ranks`.
int Rounds(size_t ranks) { return static_cast<int>(std::bit_width(ranks - 1)); }

}  // namespace

DeviceGroups GroupsAlong(const std::vector<int>& hosts, int columns, int axes) {
  const int rows = static_cast<int>(hosts.size()) / columns;
  const int row_groups = (axes & proto::ROW_AXIS) != 0 ? 1 : rows;
  const int column_groups = (axes & proto::COLUMN_AXIS) != 0 ? 1 : columns;
  DeviceGroups groups(static_cast<size_t>(row_groups) * column_groups);
  for (int position = 0; position < std::ssize(hosts); ++position) {
    const int row = position / columns % row_groups;
    groups[row * column_groups + position % column_groups].push_back(hosts[position]);
  }
  return groups;
}

CollectiveTraffic::CollectiveTraffic(const DeviceGroups& groups, const Cluster& cluster) {
  for (const std::vector<int>& group : groups) {
    std::map<int, size_t> members;  // By host.
    size_t neighbours = 1;
    for (const int host : group) neighbours = std::max(neighbours, ++members[host]);
    inside = std::max(inside, 1 - 1 / static_cast<double>(neighbours));
    for (const auto& [host, count] : members) {
      of_hosts[host] += 1 - 1 / static_cast<double>(members.size());
    }
    link.latency_seconds = std::max(
        link.latency_seconds, Rounds(neighbours) * cluster.inside_host.latency_seconds +
                                  Rounds(members.size()) * cluster.between_hosts.latency_seconds);
  }
  // Infinite for groups of one.
  link.bytes_per_second = 1 / (inside / cluster.inside_host.bytes_per_second +
                               FromBusiestHost() / cluster.between_hosts.bytes_per_second);
}

double CollectiveTraffic::FromBusiestHost() const {
  double most = 0;
  for (const auto& [host, share] : of_hosts) most = std::max(most, share);
  return most;
}

double CollectiveSeconds(const Link& groups, proto::Collective::Kind kind, double bytes) {
  return PhasesOf(kind) * (groups.latency_seconds + bytes / groups.bytes_per_second);
}

double TransferSeconds(const Cluster& cluster, const TransferTraffic& traffic) {
  return (traffic.leaves_hosts ? cluster.between_hosts : cluster.inside_host).latency_seconds +
         std::max(traffic.inside_bytes / cluster.inside_host.bytes_per_second,
                  traffic.between_bytes / cluster.between_hosts.bytes_per_second);
}

}  // namespace pipeshard
