#pragma once

#include <vector>

#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard::cuda {

// As CudaModule::ListGpus. It starts CUDA on each GPU, in order to learn its free memory.
absl::StatusOr<std::vector<GpuDescription>> ListGpus();

struct GpuTraits {
  int architecture = 0;  // 90 for sm_90.
  int multiprocessors = 0;
};

// Refuses a GPU that the process cannot see, or that is too old.
absl::StatusOr<GpuTraits> CheckGpu(int gpu);

}  // namespace pipeshard::cuda
