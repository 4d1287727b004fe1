// Times operations on this machine's devices, for `pipeshard profile`.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/runtime/device.h"
#include "pipeshard/runtime/executor/thread_team.h"

namespace pipeshard::cli {

// In an order that destroys the communicator before its operations.
struct BenchDevice {
  int index = 0;
  std::unique_ptr<Device> device;
  Stream* stream = nullptr;
  std::vector<std::unique_ptr<Operation>> operations;
  std::unique_ptr<Communicator> communicator;
};

// CPUs, or the first GPUs, each with a thread and an arena that is full of small numbers.
class DeviceBench {
 public:
  // `prepare` gives each device the same number of operations, on that device's thread.
  static absl::StatusOr<std::unique_ptr<DeviceBench>> Open(
      bool on_gpus, int devices, int64_t arena_bytes, const WaitLimits& limits,
      const std::function<void(BenchDevice&)>& prepare);
  ~DeviceBench();

  // Of one run on the average device, while all repeat it for about `duration` seconds.
  absl::StatusOr<double> Seconds(size_t operation, double duration);
  // The same for a collective, which every device must run equally often.
  absl::StatusOr<double> SecondsTogether(size_t operation);

 private:
  DeviceBench(int devices, const WaitLimits& limits) : limits_(limits), devices_(devices) {}

  // The first error, a cancellation or the deadline aborts them all.
  absl::Status OnEachDevice(const std::function<absl::Status(BenchDevice&)>& work);

  WaitLimits limits_;
  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<BenchDevice>> devices_;
  std::unique_ptr<ThreadTeam> threads_;
};

struct AllReduceTimes {
  double tiny = 0;
  double large = 0;
  int64_t large_bytes = 0;
};

absl::StatusOr<AllReduceTimes> TimeGpuAllReduce(int devices, const WaitLimits& limits);

}  // namespace pipeshard::cli
