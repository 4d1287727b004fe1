// Brings what a product needs next into the second cache, while its arithmetic hides the wait.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/common/selection.h"
#include "pipeshard/runtime/cpu/kernels/common/tiling.h"

namespace pipeshard::cpu {

// Walks over the cache lines of a matrix whose rows or columns are contiguous. It begins
// at the first chosen element.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Selection& rows, const Selection& columns, const StoredMatrix& matrix) {
    const bool by_rows = matrix.column_stride == 1;
    const Selection& runs = by_rows ? rows : columns;
    run_ = matrix.data;
    run_bytes_ = (by_rows ? columns : rows).size() * matrix.element_bytes();
    stride_ = (by_rows ? matrix.row_stride : matrix.column_stride) * matrix.element_bytes();
    runs_left_ = run_bytes_ == 0 ? 0 : runs.size();
    index_ = runs.indices();
  }

  bool is_done() const { return runs_left_ == 0; }

  [[gnu::always_inline]] void FetchLine() {
    if (is_done()) return;
    __builtin_prefetch(run_ + offset_, 0, 2);
    offset_ += kCacheLineBytes;
    if (offset_ < run_bytes_) return;
    offset_ = 0;
    if (--runs_left_ > 0 && index_ != nullptr) {
      run_ += (index_[1] - index_[0]) * stride_;
      ++index_;
    } else {
      run_ += stride_;
    }
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t offset_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t runs_left_ = 0;
  const int64_t* index_ = nullptr;  // Of the run, if they have gaps.
};

}  // namespace pipeshard::cpu
