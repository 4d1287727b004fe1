#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/gpus.h"
#include "pipeshard/runtime/cuda/task.h"
#include "pipeshard/runtime/transport/local_transport.h"

namespace pipeshard::cuda {

// All of a device whose release can wait for the GPU.
struct Holdings {
  Holdings(int gpu, GpuTraits traits)
      : resources(gpu), tasks(resources, traits.architecture, traits.multiprocessors) {}
  ~Holdings() { resources.MakeCurrent().IgnoreError(); }

  Resources resources;
  TaskCache tasks;
};

// What the GPUs of a host share in one job. Thread-safe.
class Host {
 public:
  explicit Host(const CpuOptions& options) : options_(options) {}

  const CpuOptions& options() const { return options_; }
  LocalTransport& local_transport() { return local_transport_; }

  CommunicatorKeys keys() const;
  void AddKey(int communicator, std::string key);

  // Freeing memory waits for the NCCL kernels of other devices, and holds up their threads. So the
  // holdings of a device that ends are kept until no device that uses NCCL is left.
  void AddNcclUser();
  void Release(std::unique_ptr<Holdings> holdings, bool used_nccl);

 private:
  const CpuOptions options_;
  LocalTransport local_transport_;
  mutable std::mutex mutex_;
  CommunicatorKeys keys_;
  int nccl_users_ = 0;
  std::vector<std::unique_ptr<Holdings>> kept_;
};

}  // namespace pipeshard::cuda
