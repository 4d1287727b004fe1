#include "pipeshard/runtime/cuda/kernels/elementwise/walk.h"

#include <algorithm>

#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cuda {
namespace {

using Dimension = Walk::Dimension;
using Views = std::vector<const proto::View*>;

constexpr int64_t kWidestAccess = 16;

int64_t ElementBytes(const proto::View& view) { return SizeOf(ToDType(view.type())); }

bool Continues(const Dimension& inner, const Dimension& outer) {
  return std::ranges::equal(inner.strides, outer.strides,
                            [&](int64_t step, int64_t next) { return step * inner.size == next; });
}

std::vector<Dimension> MergedDimensions(const proto::Kernel& kernel, const Views& views) {
  const bool uses_index = std::ranges::count(kernel.elementwise().steps(), proto::FN_INDEX,
                                             &proto::Elementwise::Step::function) > 0;
  const Shape shape = ShapeOf(kernel.outputs(0));
  const Shape dense = DenseStrides(shape);
  std::vector<Dimension> all;
  for (int dim = static_cast<int>(shape.size()) - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    Dimension& dimension = all.emplace_back(Dimension{shape[dim]});
    for (const proto::View* view : views) dimension.strides.push_back(view->strides(dim));
    if (uses_index) dimension.strides.push_back(dense[dim]);
  }
  if (all.empty()) return {{1, Shape(views.size() + (uses_index ? 1 : 0), 0)}};
  std::ranges::stable_sort(
      all, {}, [&](const Dimension& dimension) { return dimension.strides[kernel.inputs_size()]; });
  std::vector<Dimension> merged;
  for (const Dimension& dimension : all) {
    if (!merged.empty() && Continues(merged.back(), dimension)) {
      merged.back().size *= dimension.size;
    } else {
      merged.push_back(dimension);
    }
  }
  return merged;
}

// A slot is aligned to more than any access, so a view's offset tells its alignment.
bool IsWide(const Walk& walk, const proto::View& view, int number, int lanes) {
  static_assert(kBufferAlignment % kWidestAccess == 0);
  const int64_t alignment = std::min(lanes * ElementBytes(view), kWidestAccess);
  const auto is_aligned = [&](const Dimension& dimension) {
    return dimension.strides[number] * ElementBytes(view) % alignment == 0;
  };
  const Dimension& inner = walk.dimensions.front();
  return lanes > 1 && inner.size % lanes == 0 && inner.strides[number] == 1 &&
         view.offset() % alignment == 0 &&
         std::all_of(walk.dimensions.begin() + 1, walk.dimensions.end(), is_aligned);
}

int LanesOf(const Walk& walk, const Views& views, int first_output) {
  int64_t widest = 0;
  for (int view = 0; view < std::ssize(views); ++view) {
    if (!walk.IsUniform(view)) widest = std::max(widest, ElementBytes(*views[view]));
  }
  for (const int lanes : {widest <= 2 ? 8 : 4, 4}) {
    if (IsWide(walk, *views[first_output], first_output, lanes)) return lanes;
  }
  return 1;
}

// The number of elements, or the last position in a view if that is more.
int64_t Reach(const std::vector<Dimension>& dimensions) {
  int64_t count = 1;
  Shape last(dimensions.front().strides.size(), 0);
  for (const Dimension& dimension : dimensions) {
    count *= dimension.size;
    for (size_t view = 0; view < last.size(); ++view) {
      last[view] += (dimension.size - 1) * dimension.strides[view];
    }
  }
  return std::max(count, std::ranges::max(last));
}

}  // namespace

Walk Walk::Of(const proto::Kernel& kernel, int64_t narrow_positions) {
  Views views;
  for (const proto::View& view : kernel.inputs()) views.push_back(&view);
  for (const proto::View& view : kernel.outputs()) views.push_back(&view);
  Walk walk = {MergedDimensions(kernel, views)};
  walk.lanes = LanesOf(walk, views, kernel.inputs_size());
  for (int view = 0; view < std::ssize(views); ++view) {
    walk.is_wide.push_back(IsWide(walk, *views[view], view, walk.lanes));
  }
  walk.is_narrow = Reach(walk.dimensions) < narrow_positions;
  return walk;
}

bool Walk::IsUniform(int view) const {
  return std::ranges::all_of(
      dimensions, [view](const Dimension& dimension) { return dimension.strides[view] == 0; });
}

}  // namespace pipeshard::cuda
