// How long data takes between devices. The search and the simulator both ask here.
#pragma once

#include <map>
#include <vector>

#include "pipeshard/mesh/axes.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Groups of devices that exchange data at the same time. Each lists the hosts of its members, in
// which those of one host are neighbours.
using DeviceGroups = std::vector<std::vector<int>>;

// Of a logical mesh whose devices are on `hosts`.
DeviceGroups GroupsAlong(const std::vector<int>& hosts, const AxisSizes& shape, MeshAxes axes);

// What a collective in each group sends, for each byte of the whole tensor.
struct CollectiveTraffic {
  // A gathering or a scattering exchanges inside hosts, and sends each byte to another host only
  // once. In an all-to-all, each device sends each other its own piece.
  CollectiveTraffic(const DeviceGroups& groups, const Cluster& cluster, bool is_all_to_all = false);

  double FromBusiestHost() const;

  double inside = 0;               // From the busiest device, to others on its host.
  std::map<int, double> of_hosts;  // From each host, for all of its groups.
  Link link;                       // What that comes to, for the whole tensor.
};

// Groups that all lie alike on their hosts.
struct EvenGroups {
  int ranks = 1;
  int neighbours = 1;  // Of a group on one host.
  int per_host = 1;    // Groups.
};

// CollectiveTraffic::link for such groups, without listing them.
Link LinkOf(const EvenGroups& groups, const Cluster& cluster, bool is_all_to_all);

// For one batch of collectives in groups with that link. `bytes` counts the whole tensors.
double CollectiveSeconds(const Link& groups, proto::Collective::Kind kind, double bytes);

// An all-reduce scatters and then gathers.
inline int PhasesOf(proto::Collective::Kind kind) {
  return kind == proto::Collective::ALL_REDUCE ? 2 : 1;
}

// The size of the tensor that a collective's group has together.
double WholeBytesOf(const proto::Kernel& collective);

// The chance that a token needs a given one of `ranks` devices, if its slots go to any alike.
double NeededShare(int64_t slots, int ranks);

// Sends from one mesh to another.
struct TransferTraffic {
  double inside_bytes = 0;   // Of the busiest device, inside its host.
  double between_bytes = 0;  // Of the busiest host.
  bool leaves_hosts = false;
};

double TransferSeconds(const Cluster& cluster, const TransferTraffic& traffic);

}  // namespace pipeshard
