#pragma once

#include <mutex>
#include <optional>

#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

// Fills in this program's version, and the machine, cores and memory that it has.
void DescribeHost(proto::WorkerStatus& status);

// The GPUs that this process sees. Thread-safe.
class GpuList {
 public:
  // Fills in the GPUs, or why there are none. It loads the CUDA back end and opens each GPU, unless
  // they `may_be_busy` and have been listed before.
  void Describe(bool may_be_busy, proto::WorkerStatus& status);

 private:
  std::mutex mutex_;
  std::optional<proto::WorkerStatus> latest_;
};

}  // namespace pipeshard
