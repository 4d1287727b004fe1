// The CUDA back end's kernels, as the device sees them.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <string>
#include <typeindex>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/proto/kernel.pb.h"
#include "pipeshard/runtime/cuda/driver/check.h"
#include "pipeshard/runtime/cuda/kernels/fault.h"

namespace pipeshard::cuda {

// What the kernels of one device share. It is used on the device's thread, with the device current,
// and outlives them.
class KernelContext {
 public:
  KernelContext(int architecture, int multiprocessors)
      : architecture_(architecture), multiprocessors_(multiprocessors) {}

  int architecture() const { return architecture_; }  // 90 for sm_90.
  int multiprocessors() const { return multiprocessors_; }

  // Notes that a kernel takes a slower path than its usual one.
  void NoteSlowPath(const proto::Kernel& kernel, const std::string& reason) {
    slow_kernels_.try_emplace(reason, kernel.name());
  }
  // One for each reason.
  std::vector<std::string> notes() const;

  // The device's one T, such as a library's handle. The first use makes it with T::Create(*this).
  template <typename T>
  absl::StatusOr<T*> Shared() {
    std::shared_ptr<void>& entry = shared_[typeid(T)];
    if (entry == nullptr) {
      ASSIGN_OR_RETURN(std::unique_ptr<T> created, T::Create(*this));
      entry = std::move(created);
    }
    return static_cast<T*>(entry.get());
  }

 private:
  int architecture_;
  int multiprocessors_;
  std::map<std::type_index, std::shared_ptr<void>> shared_;
  std::map<std::string, std::string> slow_kernels_;  // The first one's name, by the reason.
};

struct KernelArguments {
  absl::Span<std::byte* const> slots;  // Each is aligned to kBufferAlignment.
  std::byte* scratch = nullptr;        // At least CudaScratchBytes, aligned to 256 bytes.
  int64_t first_row = 0;
  cudaStream_t stream = nullptr;
  FaultReporter fault;

  std::byte* Start(const proto::View& view) const { return slots[view.slot()] + view.offset(); }
};

class CudaKernel {
 public:
  virtual ~CudaKernel() = default;

  // Puts its work on the stream. It neither waits for the device, nor allocates or compiles, and
  // touches only its views and its scratch, so that a graph can capture it beside other kernels.
  virtual absl::Status Launch(const KernelArguments& arguments) const = 0;
  // Words a fault that it has reported, as the CPU back end does.
  virtual absl::Status DescribeFault(const Fault& /*fault*/) const {
    return absl::InternalError("a kernel that checks no index reported a fault");
  }
};

using Prepared = absl::StatusOr<std::unique_ptr<CudaKernel>>;

// The kernel must have passed CheckKernel, and must not be a collective. The result keeps no
// reference to it. If it has tiles, its views must have the size of `place`'s tile.
Prepared PrepareCudaKernel(const proto::Kernel& kernel, const MeshPlace& place,
                           KernelContext& context);
// Does the work of both, which IsGeluEpilogue must allow.
Prepared PrepareGeluProduct(const proto::Kernel& product, const proto::Kernel& program,
                            KernelContext& context);

}  // namespace pipeshard::cuda
