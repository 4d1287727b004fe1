// The kinds of device that can be planned for by name.
#include <algorithm>
#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "pipeshard/base/status.h"
#include "pipeshard/mesh/cluster_figures.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard {
namespace {

// The vendor's peaks.
struct Gpu {
  const char* kind;
  double float32_tflops;
  double bf16_tflops;
  double memory_gib;
  double memory_gigabytes_per_second;
  int64_t cache_mib;
  double nvlink_gigabytes_per_second;  // Each way.
};

constexpr std::array<Gpu, 4> kGpus = {{
    {"v100-16gb", 15.7, 125, 16, 900, 6, 150},  // It has no bf16, and is costed as fp16.
    {"a100-80gb", 19.5, 312, 80, 2039, 40, 300},
    {"h100-80gb", 67, 989, 80, 3350, 50, 450},
    {"cuda", 67, 989, 80, 3350, 50, 450},  // Any GPU: an H100, for want of other figures.
}};

// Rules of thumb, alike for all kinds and fitted to no measurement.
constexpr double kProductShare = 0.7;    // Of the peak, which large products reach.
constexpr double kBandwidthShare = 0.8;  // Of the peak of memory and of NVLink.
constexpr double kMemoryShare = 0.95;    // What the driver and the libraries leave.
constexpr double kCacheSpeedup = 2;
constexpr double kLaunchSeconds = 4e-6;
constexpr double kNvLinkLatency = 5e-6;
constexpr Link kGpuNetwork = {.bytes_per_second = 100e9 / 8, .latency_seconds = 20e-6};

void Describe(const Gpu& gpu, Cluster& cluster) {
  const double flops = Rounded(kProductShare * gpu.float32_tflops * 1e12);
  const double bandwidth = Rounded(kBandwidthShare * gpu.memory_gigabytes_per_second * 1e9);
  cluster.device = {
      .flops_per_second = flops,
      .memory_bytes_per_second = bandwidth,
      .memory_bytes = static_cast<int64_t>(kMemoryShare * gpu.memory_gib * 1024) << 20,
      .bf16_flops_per_second = Rounded(kProductShare * gpu.bf16_tflops * 1e12),
      .kernel_seconds = kLaunchSeconds,
      .pointwise_per_second = flops / 2,  // A multiply-add counts as two flops.
      .cache_bytes = gpu.cache_mib << 20,
      .cache_bytes_per_second = kCacheSpeedup * bandwidth,
      .kind = gpu.kind,
  };
  cluster.inside_host = {Rounded(kBandwidthShare * gpu.nvlink_gigabytes_per_second * 1e9),
                         kNvLinkLatency};
  cluster.between_hosts = kGpuNetwork;
}

}  // namespace

absl::StatusOr<Cluster> PresetCluster(absl::string_view kind, int hosts, int devices_per_host) {
  ASSIGN_OR_RETURN(const VirtualMesh cpus, VirtualMesh::Local({hosts, devices_per_host}));
  Cluster cluster = cpus.cluster();
  std::string kinds = cluster.device.kind;
  if (absl::EqualsIgnoreCase(kind, cluster.device.kind)) return cluster;
  for (const Gpu& gpu : kGpus) {
    absl::StrAppend(&kinds, ", ", gpu.kind);
    if (!absl::EqualsIgnoreCase(kind, gpu.kind)) continue;
    Describe(gpu, cluster);
    return cluster;
  }
  constexpr size_t kMostShown = 40;
  return InvalidArgument("'", absl::Utf8SafeCEscape(kind.substr(0, kMostShown)), "' is not one of ",
                         kinds);
}

}  // namespace pipeshard
