// The part of `pipeshard profile` that measures devices.
#pragma once

#include "absl/status/statusor.h"
#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard::cli {

// Runs real kernels on `devices` threads at once. Gives the figures with which the simulator
// predicts their times.
absl::StatusOr<DeviceSpec> MeasureCpuDevices(int devices, const WaitLimits& limits);

// The same for this machine's first GPU. It keeps the size of `assumed`'s cache.
absl::StatusOr<DeviceSpec> MeasureGpu(const DeviceSpec& assumed, const WaitLimits& limits);

}  // namespace pipeshard::cli
