#include "pipeshard/runtime/cuda/driver/resources.h"

#include <algorithm>

#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {

// Nothing can be done about an error here, and after a kernel's crash every call gives one.
Resources::~Resources() {
  if (!MakeCurrent().ok()) return;
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
  for (void* memory : pinned_) cudaFreeHost(memory);
  for (void* memory : on_device_) cudaFree(memory);
}

absl::Status Resources::MakeCurrent() const { return Check(cudaSetDevice(gpu_), "cudaSetDevice"); }

absl::StatusOr<std::byte*> Resources::AllocateOnDevice(int64_t bytes) {
  RETURN_IF_ERROR(MakeCurrent());
  void* memory = nullptr;
  CUDA_TRY(cudaMalloc, &memory, std::max<int64_t>(bytes, 1));
  return static_cast<std::byte*>(on_device_.emplace_back(memory));
}

absl::StatusOr<std::byte*> Resources::AllocatePinned(int64_t bytes) {
  RETURN_IF_ERROR(MakeCurrent());
  void* memory = nullptr;
  CUDA_TRY(cudaHostAlloc, &memory, std::max<int64_t>(bytes, 1), cudaHostAllocDefault);
  return static_cast<std::byte*>(pinned_.emplace_back(memory));
}

absl::StatusOr<cudaEvent_t> Resources::CreateEvent(bool timed) {
  RETURN_IF_ERROR(MakeCurrent());
  cudaEvent_t event = nullptr;
  CUDA_TRY(cudaEventCreateWithFlags, &event, timed ? cudaEventDefault : cudaEventDisableTiming);
  return events_.emplace_back(event);
}

absl::StatusOr<cudaStream_t> Resources::CreateStream(bool urgent) {
  RETURN_IF_ERROR(MakeCurrent());
  int least = 0;
  int greatest = 0;
  CUDA_TRY(cudaDeviceGetStreamPriorityRange, &least, &greatest);
  cudaStream_t stream = nullptr;
  CUDA_TRY(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, urgent ? greatest : least);
  return streams_.emplace_back(stream);
}

absl::Status Resources::Free(std::byte* memory) {
  RETURN_IF_ERROR(MakeCurrent());
  std::erase(on_device_, memory);
  return Check(cudaFree(memory), "cudaFree");
}

bool Resources::IsBusy() const {
  return MakeCurrent().ok() && std::ranges::any_of(streams_, [](cudaStream_t stream) {
           return cudaStreamQuery(stream) == cudaErrorNotReady;
         });
}

absl::StatusOr<bool> IsReached(cudaEvent_t event) {
  const cudaError_t result = cudaEventQuery(event);
  if (result == cudaErrorNotReady) return false;
  RETURN_IF_ERROR(Check(result, "the GPU's work"));
  return true;
}

}  // namespace pipeshard::cuda
