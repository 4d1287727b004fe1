#include "pipeshard/runtime/cuda/kernels/windowed/cudnn_convolution.h"
#include "pipeshard/plan/kernels/float_views.h"

namespace pipeshard::cuda {
namespace {

// The other algorithms add with atomics, or lose digits in a Fourier or Winograd transform.
constexpr auto kInputAlgorithm = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
constexpr auto kWeightAlgorithm = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;

}  // namespace

absl::StatusOr<std::unique_ptr<CudnnConvolution>> CudnnConvolution::Create(
    CudnnHandle& cudnn, const DirectConvolution& part, const CudnnLayout& layout,
    const std::string& problem) {
  std::unique_ptr<CudnnConvolution> call(new CudnnConvolution(cudnn.get(), part.pass));
  RETURN_IF_ERROR(call->Describe(part, layout));
  absl::Status fits = call->FindWorkspace(layout.workspace_bytes);
  if (absl::IsUnimplemented(fits) && part.pass == ConvolutionPass::kForward) {
    call->forward_algorithm_ = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
    fits = call->FindWorkspace(layout.workspace_bytes);
  }
  RETURN_IF_ERROR(fits);
  const absl::Status rehearsed = cudnn.Rehearse(
      absl::StrCat(part.batch, " ", problem),
      {part.batch * layout.input.floats * kFloatBytes, layout.weights.floats * kFloatBytes,
       part.batch * layout.output.floats * kFloatBytes,
       static_cast<int64_t>(call->workspace_bytes_)},
      [&](const std::vector<float*>& buffers, cudaStream_t stream) {
        return call->Launch({.accumulate = part.accumulate,
                             .x = {buffers[0]},
                             .weights = {buffers[1]},
                             .y = {buffers[2]}},
                            buffers[3], stream);
      });
  // A device that is full still runs the call, and its first step pays for the loading.
  if (!absl::IsResourceExhausted(rehearsed)) RETURN_IF_ERROR(rehearsed);
  return call;
}

absl::Status CudnnConvolution::Describe(const DirectConvolution& part, const CudnnLayout& layout) {
  const int64_t filters = part.groups * part.output_channels;
  ASSIGN_OR_RETURN(
      x_, DescribeImages(part.batch, part.groups * part.input_channels, layout.input_sides));
  ASSIGN_OR_RETURN(y_, DescribeImages(part.batch, filters, {part.down.output, part.along.output}));
  ASSIGN_OR_RETURN(weights_,
                   CreateCudnnObject(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor));
  CUDA_TRY(cudnnSetFilter4dDescriptor, weights_.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW,
           static_cast<int>(filters), static_cast<int>(part.input_channels), part.down.size,
           part.along.size);
  ASSIGN_OR_RETURN(window_, CreateCudnnObject(cudnnCreateConvolutionDescriptor,
                                              cudnnDestroyConvolutionDescriptor));
  const auto pad = [&](const SlidingAxis& axis) {
    return layout.copies_padding ? 0 : axis.pad_before;
  };
  CUDA_TRY(cudnnSetConvolution2dDescriptor, window_.get(), pad(part.down), pad(part.along),
           part.down.stride, part.along.stride, part.down.dilation, part.along.dilation,
           CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
  CUDA_TRY(cudnnSetConvolutionGroupCount, window_.get(), static_cast<int>(part.groups));
  // The default rounds the operands to TF32.
  CUDA_TRY(cudnnSetConvolutionMathType, window_.get(),
           layout.is_exact_in_tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH);
  return absl::OkStatus();
}

absl::Status CudnnConvolution::FindWorkspace(int64_t most_bytes) {
  if (pass_ == ConvolutionPass::kForward) {
    CUDA_TRY(cudnnGetConvolutionForwardWorkspaceSize, handle_, x_.get(), weights_.get(),
             window_.get(), y_.get(), forward_algorithm_, &workspace_bytes_);
  } else if (pass_ == ConvolutionPass::kInputGradient) {
    CUDA_TRY(cudnnGetConvolutionBackwardDataWorkspaceSize, handle_, weights_.get(), y_.get(),
             window_.get(), x_.get(), kInputAlgorithm, &workspace_bytes_);
  } else {
    CUDA_TRY(cudnnGetConvolutionBackwardFilterWorkspaceSize, handle_, x_.get(), y_.get(),
             window_.get(), weights_.get(), kWeightAlgorithm, &workspace_bytes_);
  }
  return workspace_bytes_ <= static_cast<size_t>(most_bytes)
             ? absl::OkStatus()
             : absl::UnimplementedError("cuDNN needs more workspace than a plan has");
}

absl::Status CudnnConvolution::Launch(const DirectConvolution& part, void* workspace,
                                      cudaStream_t stream) const {
  CUDA_TRY(cudnnSetStream, handle_, stream);
  if (pass_ == ConvolutionPass::kForward) {
    CUDA_TRY(cudnnConvolutionForward, handle_, &kCudnnOne, x_.get(), part.x.data, weights_.get(),
             part.weights.data, window_.get(), forward_algorithm_, workspace, workspace_bytes_,
             &kCudnnZero, y_.get(), part.y.data);
  } else if (pass_ == ConvolutionPass::kInputGradient) {
    CUDA_TRY(cudnnConvolutionBackwardData, handle_, &kCudnnOne, weights_.get(), part.weights.data,
             y_.get(), part.y.data, window_.get(), kInputAlgorithm, workspace, workspace_bytes_,
             &kCudnnZero, x_.get(), part.x.data);
  } else {
    CUDA_TRY(cudnnConvolutionBackwardFilter, handle_, &kCudnnOne, x_.get(), part.x.data, y_.get(),
             part.y.data, window_.get(), kWeightAlgorithm, workspace, workspace_bytes_,
             part.accumulate ? &kCudnnOne : &kCudnnZero, weights_.get(), part.weights.data);
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cuda
