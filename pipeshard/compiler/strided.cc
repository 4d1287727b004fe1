#include "pipeshard/compiler/strided.h"

#include "pipeshard/plan/queries.h"

namespace pipeshard {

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
