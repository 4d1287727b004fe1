// How long data takes between devices. The search and the simulator both ask here.
#pragma once

#include <map>
#include <vector>

#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Groups of devices that exchange data at the same time. Each lists the hosts of its members.
using DeviceGroups = std::vector<std::vector<int>>;

// Of a logical mesh whose devices are on `hosts`. `axes` is a proto::MeshAxes.
DeviceGroups GroupsAlong(const std::vector<int>& hosts, int columns, int axes);

// What an all-gather or a reduce-scatter in each group sends, for each byte of the whole tensor. A
// group exchanges inside its hosts, and sends each byte to another host only once.
struct CollectiveTraffic {
  CollectiveTraffic(const DeviceGroups& groups, const Cluster& cluster);

  double FromBusiestHost() const;

  double inside = 0;               // From the busiest device, to others on its host.
  std::map<int, double> of_hosts;  // From each host, for all of its groups.
  Link link;                       // What that comes to, for the whole tensor.
};

// For one batch of collectives in groups with that link. `bytes` counts the whole tensors.
double CollectiveSeconds(const Link& groups, proto::Collective::Kind kind, double bytes);

// An all-reduce scatters and then gathers.
inline int PhasesOf(proto::Collective::Kind kind) {
  return kind == proto::Collective::ALL_REDUCE ? 2 : 1;
}

// Sends from one mesh to another.
struct TransferTraffic {
  double inside_bytes = 0;   // Of the busiest device, inside its host.
  double between_bytes = 0;  // Of the busiest host.
  bool leaves_hosts = false;
};

double TransferSeconds(const Cluster& cluster, const TransferTraffic& traffic);

}  // namespace pipeshard
