#include "pipeshard/runtime/cuda/kernels/launch.cuh"
#include "pipeshard/runtime/cuda/kernels/switch_choice.h"

namespace pipeshard::cuda {
namespace {

__global__ void ChooseBranch(const SwitchChoice choice) {
  cudaGraphSetConditional(choice.handle, *choice.branch);
}

}  // namespace

cudaError_t LaunchSwitchChoice(const SwitchChoice& choice, cudaStream_t stream) {
  return LaunchKernel(ChooseBranch, 1, 1, stream, choice);
}

}  // namespace pipeshard::cuda
