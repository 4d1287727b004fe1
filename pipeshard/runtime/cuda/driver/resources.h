#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace pipeshard::cuda {

// Owns what a device takes from the CUDA runtime, and gives little back before its end: freeing
// memory waits for the kernels of other threads, which may be waiting for this one.
class Resources {
 public:
  explicit Resources(int gpu) : gpu_(gpu) {}
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  // For any thread.
  absl::Status MakeCurrent() const;

  // These make the GPU current. Memory is aligned to 256 bytes, and is not cleared.
  absl::StatusOr<std::byte*> AllocateOnDevice(int64_t bytes);
  absl::StatusOr<std::byte*> AllocatePinned(int64_t bytes);
  absl::StatusOr<cudaEvent_t> CreateEvent(bool timed = false);
  // It does not wait for the default stream.
  absl::StatusOr<cudaStream_t> CreateStream(bool urgent);

  // For device memory, while no device of the process is running.
  absl::Status Free(std::byte* memory);

  // Whether any of its streams still has work.
  bool IsBusy() const;

 private:
  const int gpu_;
  std::vector<void*> on_device_;
  std::vector<void*> pinned_;
  std::vector<cudaEvent_t> events_;
  std::vector<cudaStream_t> streams_;
};

// Whether the work before the event's latest record has finished.
absl::StatusOr<bool> IsReached(cudaEvent_t event);

}  // namespace pipeshard::cuda
