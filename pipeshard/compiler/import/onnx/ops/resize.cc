#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/grid_sample.h"
#include "pipeshard/compiler/layers/resize.h"

namespace pipeshard::onnx {
namespace {

constexpr int64_t kMaxResizedLength = 1 << 20;

absl::StatusOr<ResizeMethod> ReadMethod(OnnxNode& node) {
  if (node.Int("antialias", 0) != 0) return InvalidArgument("antialias is not supported");
  RETURN_IF_ERROR(node.OneOf("keep_aspect_ratio_policy", {"stretch"}).status());
  node.Ignore("extrapolation_value");  // Only tf_crop_and_resize reads it, and the region.
  ResizeMethod method = {.cubic_coefficient = node.Float("cubic_coeff_a", -0.75),
                         .excludes_outside = node.Int("exclude_outside", 0) != 0};
  ASSIGN_OR_RETURN(method.mode, node.OneOf("mode", {"nearest", "linear", "cubic"}));
  ASSIGN_OR_RETURN(method.coordinates,
                   node.OneOf("coordinate_transformation_mode",
                              {"half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"}));
  ASSIGN_OR_RETURN(
      method.rounding,
      node.OneOf("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  return method;
}

absl::StatusOr<ResizedAxis> Resized(const ResizeMethod& method, Value x, int axis, double given,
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

absl::StatusOr<std::vector<ResizedAxis>> ReadAxes(OnnxNode& node, const ResizeMethod& method) {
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

Translated TranslateResize(OnnxNode& node) {
  ASSIGN_OR_RETURN(const ResizeMethod method, ReadMethod(node));
  ASSIGN_OR_RETURN(std::vector<ResizedAxis> axes, ReadAxes(node, method));
  return Resize(node.Input(0), method, std::move(axes));
}

Translated TranslateGridSample(OnnxNode& node) {
  ASSIGN_OR_RETURN(const std::string mode,
                   node.OneOf("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"}));
  ASSIGN_OR_RETURN(const std::string padding,
                   node.OneOf("padding_mode", {"zeros", "border", "reflection"}));
  return SampleAtGrid(
      node.Input(0), node.Input(1),
      {mode.substr(mode.starts_with("bi") ? 2 : 0), padding, node.Int("align_corners", 0) != 0});
}

}  // namespace

OpTable ResizeOps() {
  return {{"Resize", {1, 4, TranslateResize, 1}}, {"GridSample", {2, 2, TranslateGridSample}}};
}

}  // namespace pipeshard::onnx
