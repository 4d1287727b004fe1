// From the flags that describe hardware to a cluster.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard::cli {

inline constexpr const char* kAnyGpu = "cuda";

struct HardwareFlags {
  std::string cluster;  // A file, in place of the next two.
  std::optional<VirtualMesh::LocalShape> mesh;
  std::string device;
  // These two replace the figures of the file or of the kind of device.
  std::optional<double> network_gbps;
  std::optional<int64_t> device_memory;
};

// It looks at no GPU.
absl::StatusOr<Cluster> DescribeCluster(const HardwareFlags& flags);

// The same, to run here: `--device cuda` stands for this machine's GPUs, and unless a flag states a
// GPU's memory, it is at most the device's share of what is free. `program` finds the GPUs.
absl::StatusOr<Cluster> DescribeLocalCluster(const HardwareFlags& flags, const std::string& program,
                                             const WaitLimits& limits);

int CountCpus(const Cluster& cluster);

// Gives each CPU whose memory is not stated its share of what this machine offers. Returns that
// share, if any device got it.
std::optional<int64_t> ShareThisMachine(Cluster& cluster);

}  // namespace pipeshard::cli
