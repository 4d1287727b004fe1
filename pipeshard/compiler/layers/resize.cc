#include "pipeshard/compiler/layers/resize.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// Where in the input an element of the result lies.
double Coordinate(const ResizeMethod& method, const ResizedAxis& axis, int64_t index) {
  const auto at = static_cast<double>(index);
  if (method.coordinates == "asymmetric") return at / axis.scale;
  if (axis.after == 1 && method.coordinates != "half_pixel") return 0;
  if (method.coordinates != "align_corners") return (at + 0.5) / axis.scale - 0.5;
  return at * static_cast<double>(axis.before - 1) / static_cast<double>(axis.after - 1);
}

double NearestTo(const ResizeMethod& method, double coordinate) {
  const double at = static_cast<float>(coordinate);  // The scale's rounding must not break a tie.
  if (method.rounding == "floor") return std::floor(at);
  if (method.rounding == "ceil") return std::ceil(at);
  return method.rounding == "round_prefer_ceil" ? std::floor(at + 0.5) : std::ceil(at - 0.5);
}

double Clamped(const ResizedAxis& axis, double index) {
  return std::clamp(index, 0.0, static_cast<double>(axis.before - 1));
}

// Repeats each element along an axis, which needs no gather.
Value Repeat(Value x, int axis, int64_t times) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis + 1, 1);
  const Value apart = Reshape(x, shape);
  shape[axis + 1] = times;
  Shape merged = x.shape();
  merged[axis] *= times;
  return Reshape(Broadcast(apart, shape), merged);
}

Value ResizeNearest(Value x, const ResizeMethod& method, const ResizedAxis& axis) {
  const int64_t times = axis.after / axis.before;
  bool repeats = axis.after % axis.before == 0 && x.rank() < kMaxRank;
  Array indices(TensorType{DType::kInt64, {axis.after}});
  for (int64_t i = 0; i < axis.after; ++i) {
    indices[i] = Clamped(axis, NearestTo(method, Coordinate(method, axis, i)));
    repeats = repeats && static_cast<int64_t>(indices[i]) == i / times;
  }
  if (repeats) return Repeat(x, axis.axis, times);
  return Take(x, AddConstant(Module::Of(x), indices), axis.axis, /*wrap_negative=*/false);
}

// The weight of an element at this distance. The cubic one is Keys's.
double WeightAt(const ResizeMethod& method, double distance) {
  const double a = method.cubic_coefficient;
  if (method.mode == "linear") return 1 - distance;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

Value Interpolate(Value x, const ResizeMethod& method, const ResizedAxis& axis) {
  const int reach = method.mode == "linear" ? 1 : 2;
  const int taps = 2 * reach;
  Shape along(x.rank() - axis.axis, 1);
  along[0] = axis.after;
  std::vector<Array> indices(taps, Array(TensorType{DType::kInt64, {axis.after}}));
  std::vector<Array> weights(taps, Array(TensorType{DType::kFloat32, along}));
  for (int64_t i = 0; i < axis.after; ++i) {
    const double coordinate = Coordinate(method, axis, i);
    double total = 0;
    for (int tap = 0; tap < taps; ++tap) {
      const double index = std::floor(coordinate) + 1 - reach + tap;
      indices[tap][i] = Clamped(axis, index);
      if (method.excludes_outside && indices[tap][i] != index) continue;
      total += weights[tap][i] = WeightAt(method, std::abs(index - coordinate));
    }
    for (Array& weight : weights) weight[i] = static_cast<float>(weight[i] / total);
  }
  Module& module = Module::Of(x);
  Value sum;
  for (int tap = 0; tap < taps; ++tap) {
    const Value taken = Take(x, AddConstant(module, indices[tap]), axis.axis,
                             /*wrap_negative=*/false);
    const Value term = taken * AddConstant(module, weights[tap]);
    sum = tap == 0 ? term : sum + term;
  }
  return sum;
}

}  // namespace

Value Resize(Value x, const ResizeMethod& method, std::vector<ResizedAxis> axes) {
  const bool is_nearest = method.mode == "nearest";
  if (!is_nearest && x.dtype() != DType::kFloat32) {
    return Module::Of(x).Fail("mode '", method.mode, "' takes floats");
  }
  // The last axis is the slowest to gather, so it goes before an enlargement of the others.
  std::ranges::sort(axes, std::greater(), &ResizedAxis::axis);
  for (const ResizedAxis& axis : axes) {
    if (axis.scale == 1 || !x.valid()) continue;
    x = is_nearest ? ResizeNearest(x, method, axis) : Interpolate(x, method, axis);
  }
  return x;
}

}  // namespace pipeshard
