// How reductions, scatter-adds and routed products use their scratch on a GPU.
#pragma once

#include <cstdint>

namespace pipeshard {

// Into how many pieces a reduction of x[outer,n,inner] cuts n, so as to keep a GPU busy. With more
// than one, scratch holds their float32 results, [outer,pieces,inner]. It depends on the shape
// alone, and so the order of a sum is the same on every GPU.
int64_t CudaReductionPieces(int64_t outer, int64_t n, int64_t inner);

// The most blocks that share the rows of a norm's gradient, two for each multiprocessor of an H100.
// Scratch holds the float32 sums of each, as [dscale or dbias,blocks,width].
inline constexpr int64_t kCudaNormGradientBlocks = 264;

// A scatter-add sorts its updates by their target, and first sums each run of this many that has
// only one target.
inline constexpr int64_t kCudaScatterRun = 64;

// Byte offsets into a scatter-add's scratch.
struct CudaScatterScratch {
  CudaScatterScratch(int64_t updates, int64_t width);

  int64_t list_bytes;  // It begins with four lists of an int64 for each update.
  int64_t run_sums;
  int64_t sort_space;  // CUB's, up to the end.
  int64_t end;
};

// Byte offsets into a routed product's scratch, which begins with an int64 for each expert's first
// place among the sorted slots, and for the end.
struct CudaRoutedScratch {
  CudaRoutedScratch(int64_t experts, int64_t slots, int64_t summed_width);

  int64_t order;  // The sorted slots.
  int64_t terms;  // Each slot's float32 result, if they are summed.
  int64_t end;
};

}  // namespace pipeshard
