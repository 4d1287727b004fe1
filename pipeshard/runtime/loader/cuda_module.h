// The CUDA back end is a module that is loaded on demand, so that the program also starts on a
// machine without CUDA. It takes the project's other code from the program that loads it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard {

struct GpuDescription {
  std::string name;
  std::string uuid;
  int architecture = 0;  // 90 for sm_90.
  int64_t memory_bytes = 0;
  int64_t free_bytes = 0;
};

struct CudaOptions {
  // For each of the host's devices, its GPU among those that the process can see.
  std::vector<int> gpus;
  CpuOptions host;  // How a GPU reaches the CPU ranks of a communicator.
};

class CudaModule {
 public:
  virtual ~CudaModule() = default;

  // The GPUs that the process can see. Without any, the error says what is missing.
  virtual absl::StatusOr<std::vector<GpuDescription>> ListGpus() const = 0;
  virtual absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(
      const CudaOptions& options) const = 0;
};

// Loads $PIPESHARD_CUDA_MODULE, or else the module in ../lib from the program, once. The
// error says what is missing: the module, or a library that it needs.
absl::StatusOr<const CudaModule*> LoadCudaModule();

// What the module exports.
extern "C" const CudaModule* PipeshardCudaModule();

}  // namespace pipeshard
