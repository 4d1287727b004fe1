// The tokens that the ranks of an expert axis need of each other.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace pipeshard::cuda {

// As kernel.proto's ListTokens.
struct TokenLists {
  const int64_t* choices = nullptr;
  int64_t outer = 0;
  int64_t size = 0;
  int64_t inner = 0;
  int64_t k = 0;
  int64_t experts = 0;
  int64_t ranks = 1;
  int64_t rank = 0;
  int64_t* own = nullptr;
  int64_t own_length = 0;
  int64_t* needed = nullptr;
  int64_t* counts = nullptr;
};

cudaError_t LaunchListTokens(const TokenLists& lists, cudaStream_t stream);

}  // namespace pipeshard::cuda
