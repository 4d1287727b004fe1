#include "pipeshard/compiler/layers/grid_sample.h"

#include <vector>

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

struct Tap {
  Value index;
  Value weight;
};

Value Padded(Value at, int64_t size, const GridSampling& options) {
  const auto last = static_cast<double>(size - 1);
  if (options.padding == "zeros") return at;
  if (options.padding == "reflection" && size > 1) {
    const double low = options.aligns_corners ? 0 : -0.5;
    const Value span = ScalarLike(at, last - 2 * low);
    const Value phase = Remainder(Abs(at + -low), span * 2);
    at = Select(Less(phase, span), phase, span * 2 - phase) + low;
  }
  return Saturate(at, ScalarLike(at, 0), ScalarLike(at, last));
}

// Keys's weights, for the four neighbours.
std::vector<Value> CubicWeights(Value part) {
  constexpr double kA = -0.75;
  const auto near = [](Value d) { return (d * (kA + 2) + -(kA + 3)) * d * d + 1; };
  const auto far = [](Value d) { return (((d + -5) * d + 8) * d + -4) * kA; };
  return {far(part + 1), near(part), near(-part + 1), far(-part + 2)};
}

std::vector<Tap> TapsAlong(Value coordinate, int64_t size, const GridSampling& options) {
  const bool is_cubic = options.mode == "cubic";
  const auto length = static_cast<double>(size);
  Value at = options.aligns_corners ? (coordinate + 1) * ((length - 1) / 2)
                                    : ((coordinate + 1) * length + -1) * 0.5;
  if (!is_cubic) at = Padded(at, size, options);
  const Value first = options.mode == "nearest" ? Round(at) : Floor(at);
  std::vector weights = {-(at - first) + 1, at - first};
  if (is_cubic) weights = CubicWeights(at - first);
  if (options.mode == "nearest") weights = {ScalarLike(at, 1)};
  std::vector<Tap> taps;
  for (const Value weight : weights) {
    Value index = Detach(first) + static_cast<double>(std::ssize(taps) - (is_cubic ? 1 : 0));
    if (is_cubic) index = Padded(index, size, options);
    const Value zero = ScalarLike(at, 0);
    const Value is_inside = Minimum(LessEqual(zero, index), Less(index, ScalarLike(at, length)));
    taps.push_back(
        {Cast(Select(is_inside, index, zero), DType::kInt64), Select(is_inside, weight, zero)});
  }
  return taps;
}

}  // namespace

Value SampleAtGrid(Value x, Value grid, const GridSampling& options) {
  Module& module = Module::Of(x);
  const int axes = x.rank() - 2;
  if (axes < 1 || axes > 3 || grid.rank() != x.rank() || grid.dim(-1) != axes ||
      grid.dim(0) != x.dim(0) || NumElements(x.shape()) == 0 || !IsFloat(x.dtype()) ||
      !IsFloat(grid.dtype())) {
    return module.Fail("a grid ", grid.type().ToString(), " does not suit ", x.type().ToString());
  }
  const Shape points = {x.dim(0), SizeOfDims(grid, 1, axes + 1)};
  std::vector<Tap> corners = {{Scalar(module, DType::kInt64, 0), ScalarLike(x, 1)}};
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t size = x.dim(2 + axis);
    const std::vector<Tap> taps =
        TapsAlong(Reshape(Slice(grid, -1, axes - 1 - axis, axes - axis), points), size, options);
    for (const Tap& outer : std::exchange(corners, {})) {
      for (const Tap& tap : taps)
        corners.push_back(
            {outer.index * static_cast<double>(size) + tap.index, outer.weight * tap.weight});
    }
  }
  const Value pixels = SwapAxes(Reshape(x, {x.dim(0), x.dim(1), -1}), 1, 2);
  Value sum = ScalarLike(x, 0);
  for (const auto& [index, weight] : corners)
    sum = sum +
          GatherRows(pixels, index, /*wrap_negative=*/false) * Reshape(weight, Joined(points, {1}));
  return Reshape(SwapAxes(sum, 1, 2), Joined(Dims(x, 0, 2), Dims(grid, 1, axes + 1)));
}

}  // namespace pipeshard
