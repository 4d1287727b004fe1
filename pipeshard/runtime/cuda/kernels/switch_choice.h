#pragma once

#include <cuda_runtime_api.h>

namespace pipeshard::cuda {

struct SwitchChoice {
  const int* branch;
  cudaGraphConditionalHandle handle;
};

// Tells a graph's conditional node which branch to take.
cudaError_t LaunchSwitchChoice(const SwitchChoice& choice, cudaStream_t stream);

}  // namespace pipeshard::cuda
