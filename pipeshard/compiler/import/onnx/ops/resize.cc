// Resize, one axis at a time. Each element is a weighted sum of a few that are gathered.
#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {
namespace {

constexpr int64_t kMaxResizedLength = 1 << 20;

struct Method {
  std::string mode;
  std::string coordinates;
  std::string rounding;
  double cubic_coefficient = 0;
  bool excludes_outside = false;
};

struct ResizedAxis {
  int axis = 0;
  int64_t before = 0;
  int64_t after = 0;
  double scale = 1;
};

// A string attribute, whose default is the first choice.
absl::StatusOr<std::string> OneOf(OnnxNode& node, const char* name,
                                  const std::vector<std::string>& choices) {
  std::string value = node.String(name, choices[0]);
  if (std::ranges::count(choices, value) > 0) return value;
  return InvalidArgument(name, " '", value, "' is not supported");
}

absl::StatusOr<Method> ReadMethod(OnnxNode& node) {
  if (node.Int("antialias", 0) != 0) return InvalidArgument("antialias is not supported");
  RETURN_IF_ERROR(OneOf(node, "keep_aspect_ratio_policy", {"stretch"}).status());
  node.Ignore("extrapolation_value");  // Only tf_crop_and_resize reads it, and the region.
  Method method = {.cubic_coefficient = node.Float("cubic_coeff_a", -0.75),
                   .excludes_outside = node.Int("exclude_outside", 0) != 0};
  ASSIGN_OR_RETURN(method.mode, OneOf(node, "mode", {"nearest", "linear", "cubic"}));
  ASSIGN_OR_RETURN(method.coordinates,
                   OneOf(node, "coordinate_transformation_mode",
                         {"half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"}));
  ASSIGN_OR_RETURN(
      method.rounding,
      OneOf(node, "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  return method;
}

absl::StatusOr<ResizedAxis> Resized(const Method& method, Value x, int axis, double given,
                                    bool is_size) {
  const auto before = static_cast<double>(x.dim(axis));
  // Rounded as a scale is, so that 10 x 0.7 is 7.
  const double length = is_size ? given : static_cast<float>(before * given);
  if (length == before) return ResizedAxis{axis, x.dim(axis), x.dim(axis)};
  if (!(length >= 1 && length <= kMaxResizedLength) || before == 0) {
    return InvalidArgument("it cannot resize axis ", axis, " from ", before, " to ", length,
                           "; a length must be from 1 to ", kMaxResizedLength);
  }
  if (method.coordinates == "align_corners" && length != std::floor(length)) {
    return InvalidArgument("ONNX and PyTorch disagree on align_corners with a scale that gives a ",
                           "length of ", length, "; give sizes instead");
  }
  return ResizedAxis{axis, x.dim(axis), static_cast<int64_t>(length),
                     is_size ? length / before : given};
}

absl::StatusOr<std::vector<ResizedAxis>> ReadAxes(OnnxNode& node, const Method& method) {
  const Value x = node.Input(0);
  std::vector<int> axes = Axes(x.rank());
  if (const AttributeProto* listed = node.Attribute("axes")) {
    const std::vector<int64_t> numbers(listed->ints().begin(), listed->ints().end());
    ASSIGN_OR_RETURN(axes, CheckAxes(numbers, x.rank()));
  }
  const auto has = [&](int index) {
    return node.Input(index).valid() && NumElements(node.Input(index).shape()) > 0;
  };
  const bool has_sizes = has(3);
  if (has(2) == has_sizes) return InvalidArgument("it takes either scales or sizes");
  ASSIGN_OR_RETURN(const Array given, node.Known(has_sizes ? 3 : 2));
  if (given.size() != std::ssize(axes)) {
    return InvalidArgument("it takes ", axes.size(), " scales or sizes, not ", given.size());
  }
  std::vector<ResizedAxis> resized(axes.size());
  for (int i = 0; i < std::ssize(axes); ++i) {
    ASSIGN_OR_RETURN(resized[i], Resized(method, x, axes[i], given[i], has_sizes));
  }
  return resized;
}

// Where in the input an element of the result lies.
double Coordinate(const Method& method, const ResizedAxis& axis, int64_t index) {
  const auto at = static_cast<double>(index);
  if (method.coordinates == "asymmetric") return at / axis.scale;
  if (axis.after == 1 && method.coordinates != "half_pixel") return 0;
  if (method.coordinates != "align_corners") return (at + 0.5) / axis.scale - 0.5;
  return at * static_cast<double>(axis.before - 1) / static_cast<double>(axis.after - 1);
}

double NearestTo(const Method& method, double coordinate) {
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

Value ResizeNearest(Value x, const Method& method, const ResizedAxis& axis) {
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
double WeightAt(const Method& method, double distance) {
  const double a = method.cubic_coefficient;
  if (method.mode == "linear") return 1 - distance;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

Value Interpolate(Value x, const Method& method, const ResizedAxis& axis) {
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

Translated TranslateResize(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Method method, ReadMethod(node));
  ASSIGN_OR_RETURN(std::vector<ResizedAxis> axes, ReadAxes(node, method));
  Value x = node.Input(0);
  const bool is_nearest = method.mode == "nearest";
  if (!is_nearest && x.dtype() != DType::kFloat32) {
    return InvalidArgument("mode '", method.mode, "' takes floats");
  }
  // The last axis is the slowest to gather, so it goes before an enlargement of the others.
  std::ranges::sort(axes, std::greater(), &ResizedAxis::axis);
  for (const ResizedAxis& axis : axes) {
    if (axis.scale == 1) continue;
    x = is_nearest ? ResizeNearest(x, method, axis) : Interpolate(x, method, axis);
    RETURN_IF_ERROR(node.module().status());
  }
  return x;
}

}  // namespace

OpTable ResizeOps() { return {{"Resize", {1, 4, TranslateResize, 1}}}; }

}  // namespace pipeshard::onnx
