// Runs single kernels on the first GPU, through the interface that the executor uses.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "pipeshard/runtime/device.h"

namespace pipeshard {

// By slot.
using Buffers = std::vector<std::vector<std::byte>>;

class GpuRunner {
 public:
  // The error says what is missing: the module or a GPU.
  static absl::StatusOr<std::unique_ptr<GpuRunner>> Create();

  // Runs the kernel twice on the buffers' present contents, and leaves the result in them. Fails
  // the test if the two differ where kernel.proto promises the same bits, or if the kernel writes
  // next to its scratch.
  absl::Status Run(const proto::Kernel& kernel, Buffers& buffers, int64_t first_row,
                   const MeshPlace& place);

 private:
  struct Layout;
  struct KeptKernel {
    proto::Kernel kernel;
    const proto::Kernel* address = &kernel;
  };

  absl::Status Reserve(int64_t bytes);
  absl::StatusOr<Buffers> RunOnce(Operation& task, const Layout& layout, Buffers buffers);

  std::deque<KeptKernel> kernels_;  // They must outlive the back end.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Device> device_;
  Stream* stream_ = nullptr;
  int64_t capacity_ = 0;  // 0 after an error, since the device then runs nothing more.
};

}  // namespace pipeshard
