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
  double float32_tflops;
  double bf16_tflops;
  double fp8_tflops;
  double memory_gib;
  double memory_gigabytes_per_second;
  int64_t cache_mib;
  double nvlink_gigabytes_per_second;  // Each way.
  double network_gigabits_per_second;  // Of a usual host of eight.
};

// It has no bf16, and is costed as fp16.
constexpr Gpu kV100 = {15.7, 125, 0, 16, 900, 6, 150, 100};
constexpr Gpu kA100 = {19.5, 312, 0, 80, 2039, 40, 300, 100};
constexpr Gpu kH100 = {67, 989, 1979, 80, 3350, 50, 450, 3200};

// What kernels reach, as shares of those peaks.
struct Reach {
  double products;
  double fp8_products;
  double attention;  // Of the rate of products.
  double bandwidth;  // Of memory. It also stands for passes that a system leaves unfused.
  double nvlink;
  double hidden_collectives;
  double memory;  // What the driver and the libraries leave.
};

// Rules of thumb for ours, which are fitted to no measurement.
constexpr Reach kOurs = {0.7, 0.6, 0.6, 0.8, 0.8, 0, 0.95};
// Fitted to other systems' published runs, which benchmarks/published.py replays.
constexpr Reach kPublished = {0.73, 0.68, 0.5, 0.42, 0.8, 0.75, 0.97};

struct Preset {
  const char* kind;
  const Gpu& gpu;
  const Reach& reach;
};

constexpr std::array<Preset, 5> kPresets = {{
    {"v100-16gb", kV100, kOurs},
    {"a100-80gb", kA100, kOurs},
    {"h100-80gb", kH100, kOurs},
    {"h100-80gb-published", kH100, kPublished},
    {"cuda", kH100, kOurs},  // Any GPU: an H100, for want of other figures.
}};

constexpr double kCacheSpeedup = 2;
constexpr double kLaunchSeconds = 4e-6;
constexpr double kNvLinkLatency = 5e-6;
constexpr double kNetworkLatency = 20e-6;

void Describe(const Preset& preset, Cluster& cluster) {
  const auto& [kind, gpu, reach] = preset;
  const double flops = Rounded(reach.products * gpu.float32_tflops * 1e12);
  const double bandwidth = Rounded(reach.bandwidth * gpu.memory_gigabytes_per_second * 1e9);
  cluster.device = {
      .flops_per_second = flops,
      .memory_bytes_per_second = bandwidth,
      .memory_bytes = static_cast<int64_t>(reach.memory * gpu.memory_gib * 1024) << 20,
      .bf16_flops_per_second = Rounded(reach.products * gpu.bf16_tflops * 1e12),
      .kernel_seconds = kLaunchSeconds,
      .attention_share = reach.attention,
      .pointwise_per_second = flops / 2,  // A multiply-add counts as two flops.
      .cache_bytes = gpu.cache_mib << 20,
      .cache_bytes_per_second = kCacheSpeedup * bandwidth,
      .kind = kind,
      .fp8_flops_per_second = Rounded(reach.fp8_products * gpu.fp8_tflops * 1e12),
      .hidden_collectives_share = reach.hidden_collectives,
  };
  cluster.inside_host = {Rounded(reach.nvlink * gpu.nvlink_gigabytes_per_second * 1e9),
                         kNvLinkLatency};
  cluster.between_hosts = {gpu.network_gigabits_per_second * 1e9 / 8, kNetworkLatency};
}

}  // namespace

double PeakFlopsPerSecond(const DeviceSpec& device, bool in_float32) {
  const auto preset = std::ranges::find(kPresets, device.kind, &Preset::kind);
  if (preset == kPresets.end())
    return in_float32 ? device.flops_per_second : device.bf16_flops_per_second;
  return 1e12 * (in_float32 ? preset->gpu.float32_tflops : preset->gpu.bf16_tflops);
}

absl::StatusOr<Cluster> PresetCluster(absl::string_view kind, int hosts, int devices_per_host) {
  ASSIGN_OR_RETURN(const VirtualMesh cpus, VirtualMesh::Local({hosts, devices_per_host}));
  Cluster cluster = cpus.cluster();
  std::string kinds = cluster.device.kind;
  if (absl::EqualsIgnoreCase(kind, cluster.device.kind)) return cluster;
  for (const Preset& preset : kPresets) {
    absl::StrAppend(&kinds, ", ", preset.kind);
    if (!absl::EqualsIgnoreCase(kind, preset.kind)) continue;
    Describe(preset, cluster);
    return cluster;
  }
  constexpr size_t kMostShown = 40;
  return InvalidArgument("'", absl::Utf8SafeCEscape(kind.substr(0, kMostShown)), "' is not one of ",
                         kinds);
}

}  // namespace pipeshard
