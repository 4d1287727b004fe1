#pragma once

#include <memory>

#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard::cuda {

// Refuses GPUs that are missing or too old.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const CudaOptions& options);

}  // namespace pipeshard::cuda
