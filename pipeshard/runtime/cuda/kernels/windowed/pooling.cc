// Poolings. cuDNN takes plain averages. Maxima are ours, since its manual does not say which of
// equal elements gets the gradient, nor what a window of infinities gives.
#include <algorithm>

#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cuda/kernels/cudnn/handle.h"
#include "pipeshard/runtime/cuda/kernels/families.h"
#include "pipeshard/runtime/cuda/kernels/windowed/windowed.h"

namespace pipeshard::cuda {
namespace {

using proto::Pooling;

float* StartOf(const proto::View& view, const KernelArguments& arguments) {
  return reinterpret_cast<float*>(arguments.Start(view));
}

Pooling::Kind KindOf(const proto::Kernel& kernel) {
  return (kernel.has_pooling() ? kernel.pooling() : kernel.pooling_gradient()).kind();
}

// Whether cuDNN's windows, and its counts of their elements, are the kernel's.
bool HasPlainWindows(const WindowedShape& shape, int dim) {
  const WindowAxis& axis = shape.window[dim];
  return axis.dilation == 1 && axis.pad_before < axis.size && shape.input[dim] > 0 &&
         PadsEvenly(axis, shape.input[dim], shape.output[dim]) &&
         (shape.output[dim] - 1) * axis.stride <= axis.Travel(shape.input[dim]);
}

bool SuitsCudnn(const proto::Kernel& kernel, const WindowedShape& shape) {
  const auto is_taken = [](const proto::View& view) {
    const int64_t elements = NumElements(view.shape());
    return view.offset() % kCudnnAlignment == 0 && elements > 0 &&
           elements <= kWindowedPartElements;
  };
  return KindOf(kernel) != Pooling::MAX && HasPlainWindows(shape, 0) && HasPlainWindows(shape, 1) &&
         std::ranges::all_of(kernel.inputs(), is_taken) && is_taken(kernel.outputs(0));
}

class PoolingKernel : public CudaKernel {
 public:
  PoolingKernel(const proto::Kernel& kernel, const WindowedShape& shape, int64_t part_planes)
      : kernel_(kernel),
        sizes_{KindOf(kernel) == Pooling::MAX, KindOf(kernel) == Pooling::AVERAGE_WITH_PADDING,
               SlidingAxisOf(shape, 0), SlidingAxisOf(shape, 1), shape.batch},
        part_planes_(part_planes) {}

  // From then on cuDNN does the work, unless this fails.
  absl::Status HandTo(CudnnHandle& cudnn, const WindowedShape& shape) {
    ASSIGN_OR_RETURN(x_, DescribeImages(1, shape.batch, shape.input));
    ASSIGN_OR_RETURN(y_, DescribeImages(1, shape.batch, shape.output));
    ASSIGN_OR_RETURN(
        window_, CreateCudnnObject(cudnnCreatePoolingDescriptor, cudnnDestroyPoolingDescriptor));
    CUDA_TRY(cudnnSetPooling2dDescriptor, window_.get(),
             sizes_.counts_padding ? CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING
                                   : CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING,
             CUDNN_PROPAGATE_NAN, sizes_.down.size, sizes_.along.size, sizes_.down.pad_before,
             sizes_.along.pad_before, sizes_.down.stride, sizes_.along.stride);
    const int64_t pixel_bytes = shape.batch * int64_t{sizeof(float)};
    const int64_t input_bytes = pixel_bytes * shape.input[0] * shape.input[1];
    RETURN_IF_ERROR(cudnn.Rehearse(
        ProblemOf(kernel_), {input_bytes, pixel_bytes * shape.positions(), input_bytes},
        [&](const std::vector<float*>& buffers, cudaStream_t stream) {
          return CallCudnn(cudnn.get(), {.x = buffers[0], .y = buffers[1], .dx = buffers[2]},
                           stream);
        }));
    handle_ = cudnn.get();
    return absl::OkStatus();
  }

  absl::Status Launch(const KernelArguments& arguments) const override {
    PlanePooling part = Bind(arguments);
    if (handle_ != nullptr) return CallCudnn(handle_, part, arguments.stream);
    for (int64_t first = 0; first < sizes_.planes; first += part_planes_) {
      part.planes = std::min(part_planes_, sizes_.planes - first);
      RETURN_IF_ERROR(Check(LaunchPooling(part, arguments.stream), "launching a pooling"));
      const int64_t inputs = part.planes * part.down.input * part.along.input;
      part.x += inputs;
      part.y += part.planes * part.down.output * part.along.output;
      if (part.dx != nullptr) part.dx += inputs;
    }
    return absl::OkStatus();
  }

 private:
  PlanePooling Bind(const KernelArguments& arguments) const {
    const bool is_forward = kernel_.has_pooling();
    PlanePooling bound = sizes_;
    bound.x = StartOf(kernel_.inputs(is_forward ? 0 : 1), arguments);
    bound.y = StartOf(is_forward ? kernel_.outputs(0) : kernel_.inputs(0), arguments);
    bound.dx = is_forward ? nullptr : StartOf(kernel_.outputs(0), arguments);
    bound.winners = reinterpret_cast<int64_t*>(arguments.scratch);
    return bound;
  }

  absl::Status CallCudnn(cudnnHandle_t handle, const PlanePooling& at, cudaStream_t stream) const {
    CUDA_TRY(cudnnSetStream, handle, stream);
    if (kernel_.has_pooling()) {
      CUDA_TRY(cudnnPoolingForward, handle, window_.get(), &kCudnnOne, x_.get(), at.x, &kCudnnZero,
               y_.get(), at.y);
    } else {
      // An average's gradient does not depend on the output, so its gradient takes that place too.
      CUDA_TRY(cudnnPoolingBackward, handle, window_.get(), &kCudnnOne, y_.get(), at.y, y_.get(),
               at.y, x_.get(), at.x, &kCudnnZero, x_.get(), at.dx);
    }
    return absl::OkStatus();
  }

  const proto::Kernel kernel_;
  const PlanePooling sizes_;
  const int64_t part_planes_;
  cudnnHandle_t handle_ = nullptr;
  CudnnObject<cudnnTensorStruct> x_ = {nullptr, nullptr};
  CudnnObject<cudnnTensorStruct> y_ = {nullptr, nullptr};
  CudnnObject<cudnnPoolingStruct> window_ = {nullptr, nullptr};
};

}  // namespace

Prepared PreparePoolingBy(int64_t planes, const proto::Kernel& kernel, KernelContext& context) {
  WindowedShape shape = WindowedShapeOf(kernel);
  if (NumElements(kernel.outputs(0).shape()) == 0) shape.batch = 0;
  auto pooling = std::make_unique<PoolingKernel>(kernel, shape, planes);
  if (SuitsCudnn(kernel, shape)) {
    ASSIGN_OR_RETURN(CudnnHandle* const cudnn, context.Shared<CudnnHandle>());
    const absl::Status handed = pooling->HandTo(*cudnn, shape);
    if (!absl::IsUnimplemented(handed) && !absl::IsResourceExhausted(handed)) {
      RETURN_IF_ERROR(handed);
    }
  }
  return pooling;
}

Prepared PreparePooling(const proto::Kernel& kernel, const MeshPlace& /*place*/,
                        KernelContext& context) {
  return PreparePoolingBy(PooledPlanes(WindowedShapeOf(kernel)), kernel, context);
}

}  // namespace pipeshard::cuda
