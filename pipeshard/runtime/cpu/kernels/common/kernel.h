// The CPU back end's kernels, as the device sees them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

struct KernelArguments {
  absl::Span<std::byte* const> slots;  // The start of the buffer that each slot is bound to.
  std::byte* scratch = nullptr;        // At least CpuScratchBytes, aligned to 64 bytes.
  int64_t first_row = 0;               // RunTask.first_row.
};

class CpuKernel {
 public:
  virtual ~CpuKernel() = default;

  // Runs on the calling thread and allocates nothing, apart from what oneDNN does inside a matrix
  // product (see kernels/onednn.h). Several threads may run one kernel at once.
  // An index or label that is out of range gives kInvalidArgument.
  virtual absl::Status Run(const KernelArguments& arguments) const = 0;
};

// The kernel must have passed CheckKernel. The result keeps no reference to it. If it has tiles
// (see TilesOf), its views must have the size of `place`'s tile; if not, the result suits any
// place.
std::unique_ptr<CpuKernel> PrepareCpuKernel(const proto::Kernel& kernel,
                                            const MeshPlace& place = {});

// A thread calls this once, before it runs a kernel.
void PrepareThreadForKernels();

}  // namespace pipeshard
