// The part of `pipeshard profile` that measures devices.
#pragma once

#include <atomic>

#include "absl/status/statusor.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard::cli {

// Runs real kernels on `devices` threads at once. Gives the figures with which the simulator
// predicts their times.
absl::StatusOr<DeviceSpec> MeasureCpuDevices(int devices, const std::atomic<bool>& cancel);

}  // namespace pipeshard::cli
