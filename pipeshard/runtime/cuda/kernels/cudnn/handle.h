#pragma once

#include <cudnn.h>

#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

// What cuDNN does not support is kUnimplemented.
absl::Status Check(cudnnStatus_t result, absl::string_view call);

// Owns one of cuDNN's objects.
template <typename Struct>
using CudnnObject = std::unique_ptr<Struct, cudnnStatus_t (*)(Struct*)>;

template <typename Struct>
absl::StatusOr<CudnnObject<Struct>> CreateCudnnObject(cudnnStatus_t (*create)(Struct**),
                                                      cudnnStatus_t (*destroy)(Struct*)) {
  Struct* object = nullptr;
  RETURN_IF_ERROR(Check(create(&object), "creating an object of cuDNN"));
  return CudnnObject<Struct>(object, destroy);
}

// Dense float32 planes.
absl::StatusOr<CudnnObject<cudnnTensorStruct>> DescribeImages(int64_t images, int64_t channels,
                                                              std::array<int64_t, 2> sides);

// The factors by which cuDNN blends a result with what the output held.
inline constexpr float kCudnnOne = 1;
inline constexpr float kCudnnZero = 0;

// The same text for kernels that differ only in their names, and in where their operands lie.
inline std::string ProblemOf(proto::Kernel kernel) {
  kernel.clear_name();
  for (auto* views : {kernel.mutable_inputs(), kernel.mutable_outputs()}) {
    for (proto::View& view : *views) {
      view.clear_slot();
      view.clear_offset();
    }
  }
  return kernel.SerializeAsString();
}

// A device's one handle.
class CudnnHandle {
 public:
  using Call = absl::FunctionRef<absl::Status(const std::vector<float*>& buffers, cudaStream_t)>;

  static absl::StatusOr<std::unique_ptr<CudnnHandle>> Create(KernelContext& context);

  cudnnHandle_t get() const { return handle_.get(); }

  // cuDNN loads its code, and may yet refuse, when a call first runs. So this makes the call, once
  // for each `problem`, on buffers of those sizes in bytes that it borrows from the device. It
  // gives kResourceExhausted if the device has no room for them.
  absl::Status Rehearse(const std::string& problem, const std::vector<int64_t>& sizes, Call call);

 private:
  explicit CudnnHandle(int gpu) : gpu_(gpu), resources_(gpu) {}

  absl::Status RunOnBorrowedMemory(const std::vector<int64_t>& sizes, Call call) const;

  const int gpu_;
  Resources resources_;
  cudaStream_t stream_ = nullptr;
  CudnnObject<cudnnContext> handle_ = {nullptr, cudnnDestroy};
  std::map<std::string, absl::Status> rehearsals_;
};

}  // namespace pipeshard::cuda
