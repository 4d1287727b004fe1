#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "pipeshard/runtime/cuda/copier.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard::cuda {

// Room on a GPU for the batch of the step that runs, and for the next one, which a stream of its
// own brings meanwhile. Thread-safe.
class Uploads {
 public:
  // `to_buffers` makes the copies inside the GPU. It and the resources must outlive the result.
  static absl::StatusOr<std::unique_ptr<Uploads>> Create(Resources& resources, Copier& to_buffers,
                                                         int64_t bytes);

  // As Device::BeginUpload. The room is taken until the result ends.
  absl::StatusOr<std::unique_ptr<Upload>> Begin(absl::Span<const std::byte> host);

 private:
  struct Room {
    std::byte* data = nullptr;
    std::atomic<bool> is_taken = false;
  };
  class Lease;

  Uploads(Copier& to_buffers, int64_t bytes) : to_buffers_(to_buffers), bytes_(bytes) {}

  Copier& to_buffers_;
  const int64_t bytes_;
  std::unique_ptr<Copier> from_host_;
  std::array<Room, 2> rooms_;
};

}  // namespace pipeshard::cuda
