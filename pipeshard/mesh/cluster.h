// A description of hardware. Nothing here touches a machine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace pipeshard {

// What the compiler assumes of each device: the rates that kernels reach, and not the vendor's
// peaks. The defaults describe one AVX2 core.
struct DeviceSpec {
  double flops_per_second = 60e9;  // Of large float32 matrix products.
  double memory_bytes_per_second = 12e9;
  int64_t memory_bytes = 0;  // A plan that needs more is refused. 0 states no limit.
  double bf16_flops_per_second = 55e9;
  double kernel_seconds = 0.3e-6;     // What the smallest kernel takes.
  double attention_share = 0.6;       // Of the rate of products, which attention reaches.
  double pointwise_per_second = 8e9;  // Simple operations, such as additions, on cached elements.
  int64_t cache_bytes = 8 << 20;      // The device's share of the last cache.
  double cache_bytes_per_second = 40e9;
  std::string kind = "cpu";         // Or a preset's name.
  double fp8_flops_per_second = 0;  // 0 takes the rate of bf16.
  // Of the collectives inside a pass, how much runs beside its kernels. Our own back ends hide
  // none.
  double hidden_collectives_share = 0;

  // A CPU device moves its messages with the core that computes.
  bool is_cpu() const { return kind == "cpu"; }
  auto operator<=>(const DeviceSpec&) const = default;
};

struct Link {
  double bytes_per_second = 0;
  double latency_seconds = 0;

  auto operator<=>(const Link&) const = default;
};

struct Cluster {
  std::vector<int> devices_per_host;
  DeviceSpec device = {};
  // The rate is for each device, each way.
  Link inside_host = {.bytes_per_second = 8e9, .latency_seconds = 5e-6};
  // The rate is for each host, each way: its devices share it.
  Link between_hosts = {.bytes_per_second = 1e9, .latency_seconds = 100e-6};
  // If the hosts differ: an entry for each, in place of `device`.
  std::vector<DeviceSpec> device_of_host = {};
  // What it takes to start a step on the workers and to collect its result.
  double step_overhead_seconds = 200e-6;

  const DeviceSpec& DeviceOf(int host) const {
    return device_of_host.empty() ? device : device_of_host.at(host);
  }
  bool operator==(const Cluster&) const = default;
};

}  // namespace pipeshard
