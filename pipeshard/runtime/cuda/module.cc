#include <cstdlib>

#include "pipeshard/runtime/cuda/backend.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/gpus.h"
#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard {
namespace {

constexpr struct {
  const char* name;
  const char* value;
} kEnvironment[] = {
    // Streams that share a queue of the GPU wait for each other's work.
    {"CUDA_DEVICE_MAX_CONNECTIONS", "32"},
    // The kernels of different communicators start in the order in which they were issued.
    {"NCCL_LAUNCH_ORDER_IMPLICIT", "1"},
};

class Module final : public CudaModule {
 public:
  // CUDA and NCCL read the environment at their first call. What the user has set stays.
  Module() {
    for (const auto& [name, value] : kEnvironment) setenv(name, value, /*replace=*/0);
    // A capture loads its kernels. Loading one at its first launch can wait for an NCCL kernel.
    if (!cuda::UsesFastPath("graphs")) setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  }

  absl::StatusOr<std::vector<GpuDescription>> ListGpus() const override { return cuda::ListGpus(); }

  absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(
      const CudaOptions& options) const override {
    return cuda::CreateBackend(options);
  }
};

}  // namespace

extern "C" const CudaModule* PipeshardCudaModule() {
  static const Module module;
  return &module;
}

}  // namespace pipeshard
