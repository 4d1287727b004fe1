// A description of hardware. Nothing here touches a machine.
#pragma once

#include <cstdint>
#include <vector>

namespace pipeshard {

// What the compiler assumes of each device. The defaults describe one AVX2 core.
struct DeviceSpec {
  double flops_per_second = 60e9;  // Of float32 matrix products.
  double memory_bytes_per_second = 12e9;
  int64_t memory_bytes = 0;  // A plan that needs more is refused. 0 states no limit.
};

struct Link {
  double bytes_per_second = 0;
  double latency_seconds = 0;
};

struct Cluster {
  std::vector<int> devices_per_host;
  DeviceSpec device = {};
  Link inside_host = {.bytes_per_second = 8e9, .latency_seconds = 5e-6};
  Link between_hosts = {.bytes_per_second = 1e9, .latency_seconds = 100e-6};
};

}  // namespace pipeshard
