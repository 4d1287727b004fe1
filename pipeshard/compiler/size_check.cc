#include "pipeshard/compiler/size_check.h"

#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/programs.h"

namespace pipeshard {
namespace {

// How many times the cluster's memory is no near miss.
constexpr double kHopeless = 8;

std::string FormatTotal(double bytes) { return FormatBytes(SaturateToInt64(bytes)); }

// Infinite if a host states no limit.
double MemoryOf(const Cluster& cluster) {
  double total = 0;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    const auto each = static_cast<double>(cluster.DeviceOf(host).memory_bytes);
    total += each == 0 ? INFINITY : each * cluster.devices_per_host[host];
  }
  return total;
}

template <typename Entries>
double UsedBytes(const Module& module, const std::vector<int>& uses, const Entries& entries) {
  double total = 0;
  for (const auto& entry : entries) {
    if (uses[entry.value] > 0) total += static_cast<double>(module.value(entry.value).type.bytes());
  }
  return total;
}

}  // namespace

absl::Status CheckMightFit(const Module& module, const Cluster& cluster) {
  const std::vector<int> uses = module.CountUses();
  const double rows = UsedBytes(module, uses, module.tables().inputs);
  const int64_t hosts = std::ssize(cluster.devices_per_host);
  if (rows > static_cast<double>(hosts * kMaxCallBytes)) {
    return InvalidArgument("a batch has ", FormatTotal(rows), " of inputs, and each of ",
                           Plural(hosts, "host"), " takes at most ", FormatBytes(kMaxCallBytes),
                           " in a step; use a smaller batch");
  }
  const double state = UsedBytes(module, uses, module.tables().state);
  const double memory = MemoryOf(cluster);
  if (state <= kHopeless * memory) return absl::OkStatus();
  return InvalidArgument(
      "no plan fits in memory. The model's state alone takes at least ", FormatTotal(state),
      ", and all devices together have ", FormatTotal(memory), ", of which device 0 has ",
      FormatBytes(cluster.DeviceOf(0).memory_bytes),
      ". These would help: more devices; devices with more memory; a smaller model");
}

}  // namespace pipeshard
