#include "pipeshard/runtime/cuda/kernels/cudnn/handle.h"

#include <algorithm>

namespace pipeshard::cuda {

absl::Status Check(cudnnStatus_t result, absl::string_view call) {
  if (result == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  return {CUDNN_STATUS_CATEGORY(result) == CUDNN_STATUS_NOT_SUPPORTED
              ? absl::StatusCode::kUnimplemented
              : absl::StatusCode::kInternal,
          absl::StrCat(call, " failed: ", cudnnGetErrorString(result))};
}

absl::StatusOr<CudnnObject<cudnnTensorStruct>> DescribeImages(int64_t images, int64_t channels,
                                                              std::array<int64_t, 2> sides) {
  ASSIGN_OR_RETURN(auto tensor,
                   CreateCudnnObject(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor));
  CUDA_TRY(cudnnSetTensor4dDescriptor, tensor.get(), CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT,
           static_cast<int>(images), static_cast<int>(channels), static_cast<int>(sides[0]),
           static_cast<int>(sides[1]));
  return tensor;
}

absl::StatusOr<std::unique_ptr<CudnnHandle>> CudnnHandle::Create(KernelContext& /*context*/) {
  int gpu = 0;
  CUDA_TRY(cudaGetDevice, &gpu);
  std::unique_ptr<CudnnHandle> cudnn(new CudnnHandle(gpu));
  ASSIGN_OR_RETURN(cudnn->stream_, cudnn->resources_.CreateStream(/*urgent=*/false));
  ASSIGN_OR_RETURN(cudnn->handle_, CreateCudnnObject(cudnnCreate, cudnnDestroy));
  return cudnn;
}

absl::Status CudnnHandle::Rehearse(const std::string& problem, const std::vector<int64_t>& sizes,
                                   Call call) {
  const auto [entry, is_new] = rehearsals_.try_emplace(problem);
  if (is_new) entry->second = RunOnBorrowedMemory(sizes, call);
  return entry->second;
}

// No device communicates before all have loaded, so freeing the memory waits for no peer.
absl::Status CudnnHandle::RunOnBorrowedMemory(const std::vector<int64_t>& sizes, Call call) const {
  Resources borrowed(gpu_);
  std::vector<float*> buffers;
  for (const int64_t bytes : sizes) {
    const absl::StatusOr<std::byte*> buffer =
        borrowed.AllocateOnDevice(std::max<int64_t>(bytes, 1));
    if (!buffer.ok()) {
      cudaGetLastError();  // Clears it, or a library would take it for its own.
      return buffer.status();
    }
    buffers.push_back(reinterpret_cast<float*>(*buffer));
  }
  absl::Status called = call(buffers, stream_);
  if (!called.ok()) cudaGetLastError();
  CUDA_TRY(cudaStreamSynchronize, stream_);
  return called;
}

}  // namespace pipeshard::cuda
