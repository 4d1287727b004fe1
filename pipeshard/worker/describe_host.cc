#include "pipeshard/worker/describe_host.h"

#include <fstream>

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/rpc/version.h"
#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard {
namespace {

absl::StatusOr<std::vector<GpuDescription>> ListVisibleGpus() {
  ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
  return module->ListGpus();
}

proto::WorkerStatus DescribeGpus() {
  proto::WorkerStatus status;
  const absl::StatusOr<std::vector<GpuDescription>> gpus = ListVisibleGpus();
  if (!gpus.ok()) status.set_no_gpus(std::string(gpus.status().message()));
  for (const GpuDescription& found : gpus.value_or(std::vector<GpuDescription>())) {
    proto::WorkerStatus::Gpu& gpu = *status.add_gpus();
    gpu.set_name(found.name);
    gpu.set_uuid(found.uuid);
    gpu.set_architecture(found.architecture);
    gpu.set_memory_bytes(found.memory_bytes);
    gpu.set_free_bytes(found.free_bytes);
  }
  return status;
}

}  // namespace

void DescribeHost(proto::WorkerStatus& status) {
  status.set_version(ReleaseVersion());
  status.set_protocol(kProtocol);
  // Unlike the host's name, this is the same in all containers of a machine.
  std::ifstream("/proc/sys/kernel/random/boot_id") >> *status.mutable_machine();
  status.set_cores(UsableCores());
  if (const FreeMemory memory = FindFreeMemory(); !memory.owner.empty()) {
    status.set_free_bytes(memory.bytes);
    status.set_memory_source(memory.owner);
  }
}

void GpuList::Describe(bool may_be_busy, proto::WorkerStatus& status) {
  const std::lock_guard lock(mutex_);
  if (!may_be_busy || !latest_) latest_ = DescribeGpus();
  status.MergeFrom(*latest_);
}

}  // namespace pipeshard
