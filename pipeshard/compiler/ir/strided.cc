#include "pipeshard/compiler/ir/strided.h"

#include <algorithm>
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// A dimension of two views of one shape.
struct PairedAxis {
  int64_t size;
  int64_t stride;
  int64_t other_stride;
  int64_t reached = 0;
};

// By falling stride of the first view. Neighbours that both cross evenly are merged.
std::vector<PairedAxis> PairAxes(const Strided& view, const Strided& other) {
  std::vector<PairedAxis> all;
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.shape[dim] > 1)
      all.push_back({view.shape[dim], view.strides[dim], other.strides[dim]});
  }
  std::ranges::sort(all, std::greater(), &PairedAxis::stride);
  std::vector<PairedAxis> merged;
  for (PairedAxis axis : all) {
    if (!merged.empty() && merged.back().stride == axis.size * axis.stride &&
        merged.back().other_stride == axis.size * axis.other_stride) {
      axis.size *= merged.back().size;
      merged.pop_back();
    }
    merged.push_back(axis);
  }
  return merged;
}

}  // namespace

Strided Strided::Dense(const TensorType& type, int storage) {
  return {storage, 0, type.dtype, type.shape, DenseStrides(type.shape)};
}

bool Strided::IsDense() const { return pipeshard::IsDense(shape, strides); }

Strided Strided::Transposed(const std::vector<int>& permutation) const {
  Strided result = *this;
  for (size_t i = 0; i < permutation.size(); ++i) {
    result.shape[i] = shape[permutation[i]];
    result.strides[i] = strides[permutation[i]];
  }
  return result;
}

Strided Strided::Sliced(int axis, int64_t begin, int64_t end) const {
  Strided result = *this;
  result.offset += begin * strides[axis];
  result.shape[axis] = end - begin;
  return result;
}

Strided Strided::BroadcastTo(const Shape& target) const {
  Strided result = {storage, offset, dtype, target, Shape(target.size(), 0)};
  const size_t added = target.size() - shape.size();
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == target[added + i]) result.strides[added + i] = strides[i];
  }
  return result;
}

std::optional<Strided> Strided::Reshaped(const Shape& target) const {
  Strided result = {storage, offset, dtype, target, DenseStrides(target)};
  if (IsDense()) return result;
  // From the inside out, each new dimension takes its elements from a run of evenly spaced ones.
  size_t next = shape.size();
  int64_t run_size = 1;
  int64_t run_stride = 1;
  for (size_t axis = target.size(); axis-- > 0;) {
    while (run_size % target[axis] != 0) {
      --next;
      if (shape[next] == 1) continue;
      if (run_size == 1) run_stride = strides[next];
      if (strides[next] != run_stride * run_size) return std::nullopt;
      run_size *= shape[next];
    }
    result.strides[axis] = run_stride;
    run_stride *= target[axis];
    run_size /= target[axis];
  }
  return result;
}

std::optional<Strided> Strided::Following(const Strided& domain, const Strided& part) const {
  std::vector<PairedAxis> axes = PairAxes(domain, *this);
  Strided result = {storage, offset, dtype, part.shape, Shape(part.shape.size(), 0)};
  int64_t rest = part.offset - domain.offset;
  if (rest < 0) return std::nullopt;
  for (PairedAxis& axis : axes) {
    axis.reached = rest / axis.stride;
    result.offset += axis.reached * axis.other_stride;
    rest %= axis.stride;
  }
  for (size_t dim = 0; dim < part.shape.size(); ++dim) {
    const int64_t stride = part.strides[dim];
    if (part.shape[dim] == 1 || stride == 0) continue;
    const auto axis =
        std::ranges::find_if(axes, [&](const PairedAxis& each) { return each.stride <= stride; });
    if (axis == axes.end() || stride % axis->stride != 0) return std::nullopt;
    axis->reached += (part.shape[dim] - 1) * (stride / axis->stride);
    result.strides[dim] = stride / axis->stride * axis->other_stride;
  }
  const auto is_inside = [](const PairedAxis& axis) { return axis.reached < axis.size; };
  return rest == 0 && std::ranges::all_of(axes, is_inside) ? std::optional(result) : std::nullopt;
}

proto::View Strided::At(SlotId slot, int64_t bytes) const {
  proto::View view;
  view.set_slot(slot.value());
  if (NumElements(shape) > 0) view.set_offset(bytes + offset * SizeOf(dtype));
  view.set_type(ToProto(dtype));
  view.mutable_shape()->Assign(shape.begin(), shape.end());
  view.mutable_strides()->Assign(strides.begin(), strides.end());
  return view;
}

std::vector<int64_t> Strided::Positions() const {
  if (NumElements(shape) == 0) return {};  // Its other dimensions may be huge.
  std::vector<int64_t> positions = {offset};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<int64_t> longer;
    longer.reserve(positions.size() * shape[axis]);
    for (int64_t position : positions) {
      for (int64_t i = 0; i < shape[axis]; ++i) longer.push_back(position + i * strides[axis]);
    }
    positions = std::move(longer);
  }
  return positions;
}

}  // namespace pipeshard
