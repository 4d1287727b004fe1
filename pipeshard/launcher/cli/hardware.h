// From the flags that describe hardware to a cluster.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard::cli {

struct HardwareFlags {
  std::string cluster;  // A file, in place of the next two.
  std::optional<VirtualMesh::LocalShape> mesh;
  std::string device;
  // These two replace the figures of the file or of the kind of device.
  std::optional<double> network_gbps;
  std::optional<int64_t> device_memory;
};

absl::StatusOr<Cluster> DescribeCluster(const HardwareFlags& flags);

// Refuses devices that no back end runs.
absl::Status CheckRunnable(const Cluster& cluster);

// Gives each device whose memory is not stated its share of what this machine offers. Returns that
// share, if any device got it.
std::optional<int64_t> ShareThisMachine(Cluster& cluster);

}  // namespace pipeshard::cli
