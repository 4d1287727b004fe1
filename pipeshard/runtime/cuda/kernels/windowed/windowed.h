// What convolutions and poolings share, and the choices that their Prepare functions make.
#pragma once

#include "pipeshard/plan/backends/cuda_windowed_scratch.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"
#include "pipeshard/runtime/cuda/kernels/windowed/sliding.h"

namespace pipeshard::cuda {

// Without a layout, or if cuDNN refuses it, our own kernels sum term by term.
Prepared PrepareConvolutionIn(const std::optional<CudnnLayout>& layout, const proto::Kernel& kernel,
                              KernelContext& context);

// It takes that many planes at a time.
Prepared PreparePoolingBy(int64_t planes, const proto::Kernel& kernel, KernelContext& context);

inline SlidingAxis SlidingAxisOf(const WindowedShape& shape, int dim) {
  const WindowAxis& axis = shape.window[dim];
  return {static_cast<int>(axis.size),        static_cast<int>(axis.stride),
          static_cast<int>(axis.dilation),    static_cast<int>(axis.pad_before),
          static_cast<int>(axis.pad_after),   static_cast<int>(shape.input[dim]),
          static_cast<int>(shape.output[dim])};
}

}  // namespace pipeshard::cuda
