// Our own kernels for windows, for what cuDNN has no equal of. All operands are dense.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

// A WindowAxis, with the lengths of the input and of the output along it.
struct SlidingAxis {
  int size;
  int stride;
  int dilation;
  int pad_before;
  int pad_after;
  int input;
  int output;
};

enum class ConvolutionPass { kForward, kInputGradient, kWeightGradient };

// The pass writes one of the three tensors, or its gradient.
struct DirectConvolution {
  ConvolutionPass pass;
  bool accumulate;
  SlidingAxis down;
  SlidingAxis along;
  int64_t batch;
  int64_t groups;
  int64_t input_channels;
  int64_t output_channels;
  Floats x;
  Floats weights;
  Floats y;
};

// Sums term by term, so it takes any size, and is slow.
cudaError_t LaunchDirectConvolution(const DirectConvolution& convolution, cudaStream_t stream);

struct PlanePooling {
  bool takes_max;
  bool counts_padding;
  SlidingAxis down;
  SlidingAxis along;
  int64_t planes;
  const float* x;
  float* y;          // Or its gradient.
  float* dx;         // Null for the forward pass.
  int64_t* winners;  // For the gradient of a maximum: room for a number for each window.
};

cudaError_t LaunchPooling(const PlanePooling& pooling, cudaStream_t stream);

// Moves the corner of each plane to (top, left) of another, and fills the rest of that with zeros.
struct PlaneCopy {
  int64_t planes;
  Floats source;
  int source_height;
  int source_width;
  Floats target;
  int target_height;
  int target_width;
  int top;
  int left;
};

cudaError_t LaunchPlaneCopy(const PlaneCopy& copy, cudaStream_t stream);

}  // namespace pipeshard::cuda
