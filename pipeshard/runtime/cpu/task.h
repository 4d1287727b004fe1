#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "pipeshard/runtime/cpu/cpu_operation.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard {

class CpuKernel;

// Prepares the kernels of each distinct task once, for all devices of a host that can share them.
// Thread-safe.
class TaskCache {
 public:
  TaskCache();
  ~TaskCache();

  std::unique_ptr<CpuOperation> Prepare(KernelRun kernels, TaskArguments arguments);
  void ForgetUnused();

 private:
  struct Entry;

  std::mutex mutex_;
  // By where a run begins, and by the MeshPlace if it has tiles.
  std::map<std::tuple<const proto::Kernel* const*, MeshPlace>, std::shared_ptr<Entry>> entries_;
};

}  // namespace pipeshard
