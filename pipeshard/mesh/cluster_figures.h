// The figures that describe a cluster: their names and units in a file, and their limits.
#pragma once

#include <cstdint>
#include <variant>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

struct Figure {
  const char* name;
  double unit;    // In seconds, bytes or operations.
  double lowest;  // In that unit.
  double highest;

  // `amount` is in the figure's unit.
  absl::Status Check(double amount) const;
};

struct DeviceFigure : Figure {
  std::variant<double DeviceSpec::*, int64_t DeviceSpec::*> member;
  bool is_rate = false;

  // In the figure's unit.
  double Get(const DeviceSpec& device) const;
  void Set(double amount, DeviceSpec& device) const;
};

absl::Span<const DeviceFigure> DeviceFigures();
inline constexpr Figure kLinkBytes = {"gigabytes_per_second", 1e9, 1e-9, 1e21};
inline constexpr Figure kLinkBits = {"gigabits_per_second", 1e9 / 8, 8e-9, 8e21};
inline constexpr Figure kLinkLatency = {"latency_microseconds", 1e-6, 0, 1e9};
inline constexpr Figure kStepOverhead = {"step_overhead_microseconds", 1e-6, 0, 1e9};

// The default removes only the error of a change of unit.
double Rounded(double figure, int digits = 12);

// Refuses a figure that is outside its limits or not a number.
// The vendor's peak for a preset's kind, in float32 or else in bf16. Otherwise, what products
// reach.
double PeakFlopsPerSecond(const DeviceSpec& device, bool in_float32);

absl::Status CheckFigures(const Cluster& cluster);

}  // namespace pipeshard
