#include "pipeshard/mesh/cluster_figures.h"

#include <array>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

constexpr DeviceFigure Rate(const char* name, double unit, double DeviceSpec::*member) {
  return {{name, unit, 1 / unit, 1e30 / unit}, member, /*is_rate=*/true};
}

constexpr std::array<DeviceFigure, 11> kDeviceFigures = {{
    {{"memory_gib", 0x1p30, 0, 0x1p30}, &DeviceSpec::memory_bytes},
    Rate("float32_tflops", 1e12, &DeviceSpec::flops_per_second),
    Rate("bf16_tflops", 1e12, &DeviceSpec::bf16_flops_per_second),
    {{"fp8_tflops", 1e12, 0, 1e18}, &DeviceSpec::fp8_flops_per_second, /*is_rate=*/true},
    {{"hidden_collectives_share", 1, 0, 1}, &DeviceSpec::hidden_collectives_share},
    {{"attention_share", 1, 0.001, 1000}, &DeviceSpec::attention_share},
    Rate("pointwise_billions_per_second", 1e9, &DeviceSpec::pointwise_per_second),
    Rate("memory_gigabytes_per_second", 1e9, &DeviceSpec::memory_bytes_per_second),
    {{"cache_mib", 0x1p20, 0, 0x1p30}, &DeviceSpec::cache_bytes},
    Rate("cache_gigabytes_per_second", 1e9, &DeviceSpec::cache_bytes_per_second),
    {{"kernel_microseconds", 1e-6, 0, 1e9}, &DeviceSpec::kernel_seconds},
}};

absl::Status CheckDevice(const DeviceSpec& device) {
  for (const DeviceFigure& figure : kDeviceFigures) {
    RETURN_IF_ERROR(figure.Check(figure.Get(device)));
  }
  return absl::OkStatus();
}

absl::Status CheckLink(const Link& link) {
  RETURN_IF_ERROR(kLinkBytes.Check(link.bytes_per_second / kLinkBytes.unit));
  return kLinkLatency.Check(link.latency_seconds / kLinkLatency.unit);
}

}  // namespace

absl::Status Figure::Check(double amount) const {
  if (amount >= lowest && amount <= highest) return absl::OkStatus();
  return InvalidArgument(name, " must be from ", lowest, " to ", highest, ", not ", amount);
}

double DeviceFigure::Get(const DeviceSpec& device) const {
  if (const auto* bytes = std::get_if<int64_t DeviceSpec::*>(&member)) {
    return static_cast<double>(device.**bytes) / unit;
  }
  return Rounded(device.*std::get<double DeviceSpec::*>(member) / unit);
}

void DeviceFigure::Set(double amount, DeviceSpec& device) const {
  if (const auto* bytes = std::get_if<int64_t DeviceSpec::*>(&member)) {
    device.** bytes = static_cast<int64_t>(std::ceil(amount * unit));
  } else {
    device.*std::get<double DeviceSpec::*>(member) = Rounded(amount * unit);
  }
}

absl::Span<const DeviceFigure> DeviceFigures() { return kDeviceFigures; }

double Rounded(double figure, int digits) {
  PIPESHARD_CHECK(absl::SimpleAtod(absl::StrFormat("%.*g", digits, figure), &figure));
  return figure;
}

absl::Status CheckFigures(const Cluster& cluster) {
  const std::vector<DeviceSpec>& devices = cluster.device_of_host;
  if (devices.empty()) {
    RETURN_IF_ERROR(CheckDevice(cluster.device));
  } else if (devices.size() != cluster.devices_per_host.size()) {
    return InvalidArgument("the cluster has ", Plural(std::ssize(cluster.devices_per_host), "host"),
                           ", but describes the devices of ", devices.size());
  }
  for (size_t host = 0; host < devices.size(); ++host) {
    RETURN_IF_ERROR(At(absl::StrCat("host ", host), CheckDevice(devices[host])));
  }
  RETURN_IF_ERROR(At("inside_host", CheckLink(cluster.inside_host)));
  RETURN_IF_ERROR(At("between_hosts", CheckLink(cluster.between_hosts)));
  return kStepOverhead.Check(cluster.step_overhead_seconds / kStepOverhead.unit);
}

}  // namespace pipeshard
