#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "absl/types/span.h"
#include "pipeshard/runtime/cuda/driver/resources.h"

namespace pipeshard::cuda {

// Copies between a GPU and pageable memory through two pinned buffers, one of which the host fills
// or empties while the other is on the bus. Thread-safe. Each call makes the GPU current.
class Copier {
 public:
  // `most_bytes` is the size of the longest copy, and only keeps the buffers small.
  static absl::StatusOr<std::unique_ptr<Copier>> Create(Resources& resources, int64_t most_bytes);

  // These three may return before the target is written; `host` is free at once.
  absl::Status Clear(std::byte* target, int64_t bytes);
  absl::Status In(absl::Span<const std::byte> host, std::byte* target);
  absl::Status Within(const std::byte* source, std::byte* target, int64_t bytes);
  // Waits for them.
  absl::Status Flush();

  absl::Status Out(const std::byte* source, absl::Span<std::byte> host);

 private:
  struct Buffer {
    std::byte* data = nullptr;
    cudaEvent_t copied = nullptr;
  };

  Copier(const Resources& resources, size_t buffer_bytes)
      : resources_(resources), buffer_bytes_(buffer_bytes) {}

  absl::Status TurnBuffers();
  absl::Status FlushLocked();

  const Resources& resources_;
  const size_t buffer_bytes_;
  cudaStream_t stream_ = nullptr;
  std::mutex mutex_;
  std::array<Buffer, 2> buffers_;  // In fills the first.
  size_t filled_ = 0;
  bool is_writing_ = false;
};

}  // namespace pipeshard::cuda
