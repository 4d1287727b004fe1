// Brings what a product needs next into the second cache, while its arithmetic hides the wait.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/common/tiling.h"

namespace pipeshard::cpu {

// Walks over the cache lines of a matrix whose rows or columns are contiguous.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(int64_t rows, int64_t columns, const StoredMatrix& matrix) {
    const bool by_rows = matrix.column_stride == 1;
    run_ = matrix.data;
    run_bytes_ = (by_rows ? columns : rows) * matrix.element_bytes();
    stride_ = (by_rows ? matrix.row_stride : matrix.column_stride) * matrix.element_bytes();
    runs_left_ = rows * columns == 0 ? 0 : (by_rows ? rows : columns);
  }

  bool is_done() const { return runs_left_ == 0; }

  [[gnu::always_inline]] void FetchLine() {
    if (is_done()) return;
    __builtin_prefetch(run_ + offset_, 0, 2);
    offset_ += kCacheLineBytes;
    if (offset_ < run_bytes_) return;
    offset_ = 0;
    run_ += stride_;
    --runs_left_;
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t offset_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t runs_left_ = 0;
};

}  // namespace pipeshard::cpu
