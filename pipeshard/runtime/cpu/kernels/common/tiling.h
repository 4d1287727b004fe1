// The order in which an elementwise program visits its elements.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/base/shape.h"

namespace pipeshard::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

// Views of one shape, as a stack of matrices that are cut into tiles. A tile has at most
// kElementwiseBlock elements.
struct Tiling {
  // Orders the dimensions by the first view's strides, and merges those that all views allow.
  // The shape must not be empty of elements.
  static Tiling Of(const Shape& shape, const std::vector<Shape>& strides);

  struct Strides {
    Shape outer;
    int64_t row = 0;
    int64_t column = 0;
  };

  // Whether the elements of each of the view's tiles follow each other in memory.
  bool IsContiguous(const Strides& view) const {
    return view.column == 1 && (tile_rows == 1 || (tile_columns == columns && view.row == columns));
  }

  Shape outer;  // The dimensions that count the matrices.
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t tile_rows = 1;
  int64_t tile_columns = 1;
  std::vector<Strides> views;
};

// The position, in a view with the given strides, of the element that is `index`th in row-major
// order.
inline int64_t PositionOf(int64_t index, absl::Span<const int64_t> shape,
                          absl::Span<const int64_t> strides) {
  int64_t position = 0;
  for (size_t dim = shape.size(); dim-- > 0; index /= shape[dim]) {
    position += index % shape[dim] * strides[dim];
  }
  return position;
}

}  // namespace pipeshard::cpu
