// The stand-in for cuDNN's objects. It has dense float32 tensors in NCHW order, and no others.
#pragma once

#include <cudnn.h>

#include <array>
#include <cstdint>

#include "tests/runtime/cuda/standin/work.h"

struct cudnnContext {
  int device = 0;
  cudaStream_t stream = nullptr;
};

struct cudnnTensorStruct {
  int64_t size() const { return int64_t{n} * c * sides[0] * sides[1]; }
  int64_t At(int image, int channel, int row, int column) const {
    return ((int64_t{image} * c + channel) * sides[0] + row) * sides[1] + column;
  }
  bool Has(int row, int column) const {
    return row >= 0 && row < sides[0] && column >= 0 && column < sides[1];
  }
  bool operator==(const cudnnTensorStruct&) const = default;

  int n = 0;
  int c = 0;
  std::array<int, 2> sides = {};
};

struct cudnnFilterStruct : cudnnTensorStruct {};

namespace pipeshard::standin {

struct CudnnWindow {
  // Whether a window of that size makes `y`'s planes of `x`'s.
  bool Fits(const cudnnTensorStruct& x, std::array<int, 2> size, const cudnnTensorStruct& y) const;
  int Source(int dim, int position, int tap) const {
    return position * strides[dim] + tap * dilations[dim] - pads[dim];
  }

  std::array<int, 2> pads = {};
  std::array<int, 2> strides = {};
  std::array<int, 2> dilations = {1, 1};
};

Access Reading(const cudnnTensorStruct& tensor, const void* data);

// Enqueues `sum`, which adds terms to the result's elements, and then blends those into `result`.
// `accesses` are the others, and any that it writes is a workspace, which it spoils.
cudnnStatus_t EnqueueCudnn(cudnnHandle_t handle, const char* name, std::vector<Access> accesses,
                           const void* alpha, const void* beta, const cudnnTensorStruct& tensor,
                           void* result, std::function<void(double* sums)> sum);

}  // namespace pipeshard::standin
