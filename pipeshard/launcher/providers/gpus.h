// This machine's GPUs, and how a plan's workers take them. Nothing here loads CUDA.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

inline constexpr int kOldestArchitecture = 80;

struct LocalGpu {
  std::string name;
  int architecture = 0;  // 90 for sm_90.
  int64_t free_bytes = 0;
};

// Asks `program status`, so that this process gets no CUDA context. They are numbered as its
// workers see them. Without any, the error says what is missing.
absl::StatusOr<std::vector<LocalGpu>> FindGpus(const std::string& program,
                                               const WaitLimits& limits);

bool HasGpus(const Cluster& cluster);

struct GpuAssignment {
  std::vector<std::vector<int>> by_host;  // The GPU of each device; none on a host of CPUs.
  std::vector<int> users;                 // The devices on each GPU.

  bool is_shared() const;
};

// Deals the GPUs out in order, and starts again if they run out. A host never gets one twice.
absl::StatusOr<GpuAssignment> AssignGpus(const Cluster& cluster, const std::vector<LocalGpu>& gpus);

absl::Status CheckFitsGpus(const proto::Plan& plan, const GpuAssignment& assignment,
                           const std::vector<LocalGpu>& gpus);

}  // namespace pipeshard
