#pragma once

#include "pipeshard/runtime/cuda/kernels/cudnn/handle.h"
#include "pipeshard/runtime/cuda/kernels/windowed/windowed.h"

namespace pipeshard::cuda {

// One pass of a convolution over a fixed number of images, as one call of cuDNN.
class CudnnConvolution {
 public:
  // kUnimplemented if cuDNN has no algorithm that sums plain products in a fixed order within the
  // layout's workspace. `problem` is that of the kernel.
  static absl::StatusOr<std::unique_ptr<CudnnConvolution>> Create(CudnnHandle& cudnn,
                                                                  const DirectConvolution& part,
                                                                  const CudnnLayout& layout,
                                                                  const std::string& problem);

  // Of `part`, it reads only the addresses, which are the layout's, and whether to accumulate.
  absl::Status Launch(const DirectConvolution& part, void* workspace, cudaStream_t stream) const;

 private:
  CudnnConvolution(cudnnHandle_t handle, ConvolutionPass pass) : handle_(handle), pass_(pass) {}

  absl::Status Describe(const DirectConvolution& part, const CudnnLayout& layout);
  absl::Status FindWorkspace(int64_t most_bytes);

  const cudnnHandle_t handle_;
  const ConvolutionPass pass_;
  CudnnObject<cudnnTensorStruct> x_ = {nullptr, nullptr};
  CudnnObject<cudnnTensorStruct> y_ = {nullptr, nullptr};
  CudnnObject<cudnnFilterStruct> weights_ = {nullptr, nullptr};
  CudnnObject<cudnnConvolutionStruct> window_ = {nullptr, nullptr};
  cudnnConvolutionFwdAlgo_t forward_algorithm_ = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
  size_t workspace_bytes_ = 0;
};

}  // namespace pipeshard::cuda
