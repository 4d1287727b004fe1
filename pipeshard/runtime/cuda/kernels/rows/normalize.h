// Norms, softmax and cross-entropy over dense rows, as kernel.proto defines them. Each launcher
// reads only the operands of its own kernel.
#pragma once

#include <cuda_runtime_api.h>

#include "pipeshard/runtime/cuda/kernels/fault.h"
#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

struct NormRows {
  int64_t rows = 0;
  int64_t width = 0;
  Floats x;
  Floats dy;
  Floats scale;
  Floats bias;  // Null for none.
  Floats statistics;
  Floats addend;  // To the gradient; null for none.
  Floats result;
  float epsilon = 0;
  bool subtract_mean = false;
};

cudaError_t LaunchNorm(const NormRows& norm, cudaStream_t stream);
cudaError_t LaunchNormInputGradient(const NormRows& norm, cudaStream_t stream);

struct SoftmaxRows {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t gap = 0;  // Between the rows of x, in a log-sum-exp.
  Floats x;         // For the gradient, the softmax's result.
  Floats dy;
  Floats result;
};

cudaError_t LaunchSoftmax(const SoftmaxRows& softmax, cudaStream_t stream);
cudaError_t LaunchSoftmaxGradient(const SoftmaxRows& softmax, cudaStream_t stream);
cudaError_t LaunchLogSumExp(const SoftmaxRows& softmax, cudaStream_t stream);

struct CrossEntropyRows {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t gap = 0;  // Between the rows of the logits, and of their gradient.
  Floats logits;
  const int64_t* labels = nullptr;
  Floats log_sums;
  Floats dlosses;
  Floats result;
  int64_t first_class = 0;
  int64_t classes = 0;  // Of all tiles.
  int64_t ignored_label = 0;
  FaultReporter fault;
};

cudaError_t LaunchCrossEntropy(const CrossEntropyRows& loss, cudaStream_t stream);
cudaError_t LaunchCrossEntropyGradient(const CrossEntropyRows& loss, cudaStream_t stream);

}  // namespace pipeshard::cuda
