#include "pipeshard/plan/query/planned_cluster.h"

#include "pipeshard/base/status.h"
#include "pipeshard/mesh/cluster_file.h"

namespace pipeshard {

absl::StatusOr<Cluster> PlannedCluster(const proto::Plan& plan) {
  const std::vector<int> hosts(plan.devices_per_host().begin(), plan.devices_per_host().end());
  if (plan.cluster().empty()) return Cluster{.devices_per_host = hosts};
  ASSIGN_OR_RETURN(Cluster cluster, At("the plan's cluster", ParseCluster(plan.cluster())));
  if (cluster.devices_per_host != hosts) {
    return InvalidArgument("the plan's cluster has other hosts than the plan");
  }
  return cluster;
}

std::vector<bool> GpuHosts(const proto::Plan& plan) {
  const Cluster cluster = PlannedCluster(plan).value();
  std::vector<bool> has_gpus(plan.devices_per_host_size());
  for (int host = 0; host < std::ssize(has_gpus); ++host) {
    has_gpus[host] = !cluster.DeviceOf(host).is_cpu();
  }
  return has_gpus;
}

}  // namespace pipeshard
