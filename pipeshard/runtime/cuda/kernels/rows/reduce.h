// Reductions and running sums of dense x[outer,n,inner] along n.
#pragma once

#include <cuda_runtime_api.h>

#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

struct Reduction {
  // The last is a norm's: the sum of dy times the normalized x, where outer is 1.
  enum Kind { kSum, kSumOfSquares, kMax, kMaxAbs, kScaleGradient };

  Kind kind = kSum;
  Floats x;
  Floats dy;
  Floats statistics;
  Floats result;
  bool accumulate = false;
  int64_t outer = 0;
  int64_t n = 0;
  int64_t inner = 0;
};

// With more than one piece, a first pass reduces each to `scratch`: float32 [outer,pieces,inner].
cudaError_t LaunchReduction(const Reduction& reduction, int64_t pieces, void* scratch,
                            cudaStream_t stream);

struct Scan {
  Floats x;
  Floats sums;
  bool holds_integers = false;  // Whether both are int64 instead.
  bool reverse = false;
  int64_t outer = 0;
  int64_t n = 0;
  int64_t inner = 0;
};

cudaError_t LaunchScan(const Scan& scan, cudaStream_t stream);

}  // namespace pipeshard::cuda
