// How a GPU skips a product's dead rows or terms. A captured product has a fixed size, so there is
// one for each of a few sizes. The GPU picks the least that holds the live ones, and copies that
// many side by side, a chunk at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

inline constexpr int kCudaMostLiveSizes = 7;
inline constexpr int64_t kCudaMovedBytes = 16;  // Rows are copied in units of so many.

// The defaults are an H100's, by its data sheet.
struct CudaLiveCosts {
  double narrow_flops_per_byte = 280;  // What it multiplies in the time that it moves a byte.
  double float_flops_per_byte = 20;
  // A shorter product, counted in such bytes, would lose more than 5% to the choice itself.
  double least_bytes = 4e8;
  int64_t most_copied_bytes = int64_t{256} << 20;
  int64_t grain = 128;  // Of sizes and chunks.
};

struct CudaLiveRows {
  explicit CudaLiveRows(const proto::Kernel& product, const CudaLiveCosts& costs = {});

  // Those that are faster than the whole product, rising. With none, the mask is ignored.
  std::vector<int64_t> sizes;
  int64_t chunk = 0;
  // In the scratch, after what a product needs itself. All are bytes.
  int64_t choice = 0;
  int64_t order = 0;
  int64_t copy_of_a = 0;
  int64_t other_copy = 0;  // Of the result's rows, or of b's terms.
  int64_t bytes = 0;
};

}  // namespace pipeshard
