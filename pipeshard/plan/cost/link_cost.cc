#include "pipeshard/plan/cost/link_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Of the exchanges that reach all of `ranks`.
int Rounds(double ranks) {
  return static_cast<int>(std::bit_width(static_cast<size_t>(ranks) - 1));
}

// What the `neighbours` of a group on one of its hosts send, for each byte of the whole tensor.
struct HostShare {
  HostShare(double ranks, double neighbours, double hosts, const Cluster& cluster,
            bool is_all_to_all)
      : inside((neighbours - 1) / (is_all_to_all ? ranks * ranks : neighbours)),
        between(is_all_to_all ? neighbours * (ranks - neighbours) / (ranks * ranks)
                              : 1 - 1 / hosts),
        latency_seconds(Rounds(neighbours) * cluster.inside_host.latency_seconds +
                        Rounds(hosts) * cluster.between_hosts.latency_seconds) {}

  double inside;   // Each, to the others there.
  double between;  // Together, to other hosts.
  double latency_seconds;
};

// Infinite for groups of one.
double RateOf(double inside, double between, const Cluster& cluster) {
  return 1 / (inside / cluster.inside_host.bytes_per_second +
              between / cluster.between_hosts.bytes_per_second);
}

}  // namespace

DeviceGroups GroupsAlong(const std::vector<int>& hosts, const AxisSizes& shape, MeshAxes axes) {
  DeviceGroups groups(GroupSize(shape, kAllAxes ^ axes));
  for (MeshPlace place = {shape}; place.position < std::ssize(hosts); ++place.position) {
    groups[place.Rank(kAllAxes ^ axes)].push_back(hosts[place.position]);
  }
  return groups;
}

CollectiveTraffic::CollectiveTraffic(const DeviceGroups& groups, const Cluster& cluster,
                                     bool is_all_to_all) {
  std::vector<std::pair<int, double>> members;  // Each host, and its count.
  for (const std::vector<int>& group : groups) {
    members.clear();
    for (const int host : group) {
      if (members.empty() || members.back().first != host) members.emplace_back(host, 0);
      ++members.back().second;
    }
    double latency = 0;
    for (const auto& [host, count] : members) {
      const HostShare share(static_cast<double>(group.size()), count,
                            static_cast<double>(members.size()), cluster, is_all_to_all);
      inside = std::max(inside, share.inside);
      of_hosts[host] += share.between;
      latency = std::max(latency, share.latency_seconds);
    }
    link.latency_seconds = std::max(link.latency_seconds, latency);
  }
  link.bytes_per_second = RateOf(inside, FromBusiestHost(), cluster);
}

Link LinkOf(const EvenGroups& groups, const Cluster& cluster, bool is_all_to_all) {
  const double ranks = groups.ranks;
  const HostShare share(ranks, groups.neighbours, std::ceil(ranks / groups.neighbours), cluster,
                        is_all_to_all);
  return {RateOf(share.inside, groups.per_host * share.between, cluster), share.latency_seconds};
}

double CollectiveTraffic::FromBusiestHost() const {
  double most = 0;
  for (const auto& [host, share] : of_hosts) most = std::max(most, share);
  return most;
}

double CollectiveSeconds(const Link& groups, proto::Collective::Kind kind, double bytes) {
  return PhasesOf(kind) * (groups.latency_seconds + bytes / groups.bytes_per_second);
}

double WholeBytesOf(const proto::Kernel& collective) {
  const proto::View& input = collective.inputs(0);
  const proto::Collective& options = collective.collective();
  double copies = 1;
  if (options.kind() == proto::Collective::ALL_TO_ALL)
    copies = static_cast<double>(options.gathered());
  if (IsCounted(options))
    copies = static_cast<double>(collective.inputs(1).shape(1)) * options.needed_share();
  return static_cast<double>(options.tiles().size()) * copies *
         static_cast<double>(*input.shape().rbegin() * SizeOf(ToDType(input.type())));
}

double NeededShare(int64_t slots, int ranks) {
  return 1 - std::pow(1 - 1.0 / ranks, static_cast<double>(slots));
}

double TransferSeconds(const Cluster& cluster, const TransferTraffic& traffic) {
  return (traffic.leaves_hosts ? cluster.between_hosts : cluster.inside_host).latency_seconds +
         std::max(traffic.inside_bytes / cluster.inside_host.bytes_per_second,
                  traffic.between_bytes / cluster.between_hosts.bytes_per_second);
}

}  // namespace pipeshard
