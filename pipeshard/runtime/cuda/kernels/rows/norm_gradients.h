// All gradients of a norm, in one pass over its rows.
#pragma once

#include "pipeshard/runtime/cuda/kernels/rows/normalize.h"

namespace pipeshard::cuda {

struct NormGradients {
  NormRows rows;
  int sums = 0;  // How many of the next two it gives.
  float* dscale = nullptr;
  float* dbias = nullptr;
  bool accumulate = false;      // Into those.
  float* block_sums = nullptr;  // The scratch, as kCudaNormGradientBlocks lays it out.
};

// Whether its rows are aligned, of one type, and short enough for a block to hold in registers.
bool FitsOnePass(const NormRows& norm);

cudaError_t LaunchNormGradients(const NormGradients& gradients, cudaStream_t stream);

}  // namespace pipeshard::cuda
