#include "pipeshard/runtime/cpu/kernels/common/tiling.h"

#include <algorithm>

#include "pipeshard/plan/backends/cpu_scratch.h"

namespace pipeshard::cpu {
namespace {

constexpr int64_t kFloatsPerCacheLine = kCacheLineBytes / sizeof(float);

struct Dimension {
  int64_t size = 1;
  Shape strides;  // One for each view.
};

bool CanMerge(const Dimension& outer, const Dimension& inner) {
  return std::ranges::equal(outer.strides, inner.strides, [&](int64_t above, int64_t below) {
    return above == below * inner.size;
  });
}

// At least two, outermost first.
std::vector<Dimension> MergedDimensions(const Shape& shape, const std::vector<Shape>& strides) {
  std::vector<Dimension> dimensions;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    Dimension& dimension = dimensions.emplace_back(Dimension{shape[dim]});
    for (const Shape& view : strides) dimension.strides.push_back(view[dim]);
  }
  std::ranges::stable_sort(dimensions, std::greater(),
                           [](const Dimension& dimension) { return dimension.strides[0]; });
  std::vector<Dimension> merged;
  for (Dimension& dimension : dimensions) {
    if (!merged.empty() && CanMerge(merged.back(), dimension)) {
      dimension.size *= merged.back().size;
      merged.pop_back();
    }
    merged.push_back(dimension);
  }
  while (merged.size() < 2) merged.insert(merged.begin(), {1, Shape(strides.size())});
  return merged;
}

// If some view is contiguous along another dimension than the last, makes that one the rows.
bool MoveTransposedToRows(std::vector<Dimension>& dimensions) {
  const auto last = dimensions.end() - 1;
  for (size_t view = 0; view < last->strides.size(); ++view) {
    const auto contiguous = std::find_if(dimensions.begin(), last, [&](const Dimension& dimension) {
      return dimension.strides[view] == 1;
    });
    if (last->strides[view] > 1 && contiguous != last) {
      std::rotate(contiguous, contiguous + 1, last);
      return true;
    }
  }
  return false;
}

}  // namespace

Tiling Tiling::Of(const Shape& shape, const std::vector<Shape>& strides) {
  std::vector<Dimension> dimensions = MergedDimensions(shape, strides);
  const bool is_transposed = MoveTransposedToRows(dimensions);
  const size_t outer_rank = dimensions.size() - 2;
  const Dimension& rows = dimensions[outer_rank];
  const Dimension& columns = dimensions.back();

  Tiling tiling = {.rows = rows.size, .columns = columns.size};
  // The tiles of a transposed view are tall enough to use each of its cache lines whole.
  const int64_t least_rows = is_transposed ? std::min(rows.size, kFloatsPerCacheLine) : 1;
  tiling.tile_columns = std::min(columns.size, kElementwiseBlock / least_rows);
  tiling.tile_rows = std::min(rows.size, kElementwiseBlock / tiling.tile_columns);
  for (size_t dim = 0; dim < outer_rank; ++dim) tiling.outer.push_back(dimensions[dim].size);
  for (size_t view = 0; view < strides.size(); ++view) {
    Strides& tiled = tiling.views.emplace_back();
    for (size_t dim = 0; dim < outer_rank; ++dim)
      tiled.outer.push_back(dimensions[dim].strides[view]);
    tiled.row = rows.strides[view];
    tiled.column = columns.strides[view];
  }
  return tiling;
}

}  // namespace pipeshard::cpu
