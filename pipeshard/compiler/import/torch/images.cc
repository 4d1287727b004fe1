// Convolutions, pooling and resizing.

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/grid_sample.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/resize.h"
#include "pipeshard/compiler/layers/volumes.h"
#include "pipeshard/compiler/layers/windows.h"

namespace pipeshard::aten {
namespace {

// One number may stand for all axes.
Shape ForEachAxis(Translation& call, const char* name, int axes) {
  Shape values = call.Ints(name);
  if (values.size() == 1) values.resize(axes, values[0]);
  return values;
}

Sliding SlidingOf(Translation& call, const Shape& window) {
  const auto axes = static_cast<int>(window.size());
  Sliding sliding = {ForEachAxis(call, "stride", axes), ForEachAxis(call, "dilation", axes)};
  const std::string named = call.Text("padding");
  if (named.empty()) sliding.pads_after = sliding.pads_before = ForEachAxis(call, "padding", axes);
  for (int axis = 0; axis < axes && named == "same"; ++axis) {
    const int64_t total = (window[axis] - 1) * sliding.dilations[axis];
    sliding.pads_before.push_back(total / 2);
    sliding.pads_after.push_back(total - total / 2);
  }
  return sliding;
}

Translator Convolving(bool is_transposed) {
  return [=](Translation& call) {
    const Value weight = call.Tensor("weight");
    const Value x = WithRank(call.Self(), weight.rank());
    const ConvolutionOptions options = {SlidingOf(call, Dims(weight, 2, weight.rank())),
                                        call.Int("groups", 1), call.Tensor("bias")};
    const Shape extra = ForEachAxis(call, "output_padding", weight.rank() - 2);
    return call.Flag("transposed") || is_transposed
               ? TransposedConvolutionOfAnyRank(x, weight, options, extra)
               : ConvolutionOfAnyRank(x, weight, options);
  };
}

Value WithPlaces(Translation& call, const Sorted& largest) {
  call.AddResult(largest.places);
  return largest.values;
}

Translator Pooling(decltype(MaxPool)* pool, int axes) {
  return [=](Translation& call) {
    const Shape window = ForEachAxis(call, "kernel_size", axes);
    PoolingOptions options = {SlidingOf(call, window), call.Flag("ceil_mode"),
                              call.Flag("count_include_pad")};
    if (options.sliding.strides.empty()) options.sliding.strides = window;
    const Value x = WithRank(call.Self(), axes + 2);
    const auto windows = [&] { return SlidingWindows(x, window, options.sliding, call.shape()); };
    if (call.results().size() > 1) return WithPlaces(call, LargestInWindows(x, windows()));
    if (!call.Has("divisor_override")) return PoolOfAnyRank(pool, x, window, options);
    options.counts_padding = false;
    const Value means = PoolOfAnyRank(pool, x, window, options);
    return means * (WindowSizes(call.module(), windows()) * (1 / call.Number("divisor_override")));
  };
}

Translator AdaptiveMaximum(int axes) {
  return [=](Translation& call) {
    call.Ignore("output_size");
    const Value x = call.Self();
    std::vector<Windows> windows;
    for (int axis = x.rank() - axes; axis < x.rank(); ++axis)
      windows.push_back(AdaptiveWindows(x.dim(axis), call.shape()[axis]));
    return WithPlaces(call, LargestInWindows(x, windows));
  };
}

Value TranslateGridSample(Translation& call) {
  const std::array modes = {"linear", "nearest", "cubic"};
  const std::array paddings = {"zeros", "border", "reflection"};
  const Value x = call.Self();
  return SampleAtGrid(x, call.Tensor("grid"),
                      {modes.at(call.Int("interpolation_mode")),
                       paddings.at(call.Int("padding_mode")), call.Flag("align_corners")});
}

Value AverageInParts(Value x, int axis, int64_t parts) {
  const int64_t size = x.dim(axis);
  const Shape before = Dims(x, 0, axis);
  const Shape after = Dims(x, axis + 1, x.rank());
  if (size % parts == 0) {
    const Value means = Mean(Reshape(x, Joined(before, {parts, size / parts}, after)), {axis + 1});
    return Reshape(means, Joined(before, {parts}, after));
  }
  std::vector<Value> means;
  means.reserve(parts);
  for (int64_t part = 0; part < parts; ++part) {
    means.push_back(
        Mean(Slice(x, axis, part * size / parts, CeilDiv((part + 1) * size, parts)), {axis}));
  }
  return Concat(means, axis);
}

Value TranslateAdaptiveAverage(Translation& call) {
  call.Ignore("output_size");
  Value x = call.Self();
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    const int64_t parts = call.shape()[axis];
    if (parts != x.dim(axis) && parts > 0) x = AverageInParts(x, axis, parts);
  }
  return x;
}

// The factors come as a list, or else one by one.
std::vector<double> FactorsOf(Translation& call) {
  std::vector<double> factors = call.Numbers("scale_factors");
  for (const char* name : {"scales", "scales_d", "scales_h", "scales_w"}) {
    if (call.Has(name)) factors.push_back(call.Number(name));
  }
  return factors;
}

Translator Resizing(const ResizeMethod& plain) {
  return [=](Translation& call) {
    call.Ignore("output_size");
    ResizeMethod method = plain;
    if (call.Flag("align_corners")) method.coordinates = "align_corners";
    const Value x = call.Self();
    const std::vector<double> factors = FactorsOf(call);
    std::vector<ResizedAxis> axes;
    for (int axis = 2; axis < x.rank(); ++axis) {
      const int64_t after = call.shape()[axis];
      const bool has_factor = std::ssize(factors) == x.rank() - 2 && after != x.dim(axis);
      const double ratio = static_cast<double>(after) / static_cast<double>(x.dim(axis));
      axes.push_back({axis, x.dim(axis), after, has_factor ? factors[axis - 2] : ratio});
    }
    return Resize(x, method, std::move(axes));
  };
}

}  // namespace

OpTable ImageOps() {
  const Translator nearest = Resizing({"nearest", "asymmetric", "floor"});
  const Translator centered = Resizing({"nearest", "half_pixel", "round_prefer_ceil"});
  const Translator linear = Resizing({"linear", "half_pixel"});
  return {
      {"conv1d", Convolving(false)},
      {"conv2d", Convolving(false)},
      {"conv3d", Convolving(false)},
      {"convolution", Convolving(false)},
      {"conv_transpose1d", Convolving(true)},
      {"conv_transpose2d", Convolving(true)},
      {"conv_transpose3d", Convolving(true)},
      {"max_pool1d", Pooling(MaxPool, 1)},
      {"max_pool2d", Pooling(MaxPool, 2)},
      {"max_pool3d", Pooling(MaxPool, 3)},
      {"max_pool2d_with_indices", Pooling(MaxPool, 2)},
      {"max_pool3d_with_indices", Pooling(MaxPool, 3)},
      {"adaptive_max_pool2d", AdaptiveMaximum(2)},
      {"adaptive_max_pool3d", AdaptiveMaximum(3)},
      {"grid_sampler", TranslateGridSample},
      {"grid_sampler_2d", TranslateGridSample},
      {"grid_sampler_3d", TranslateGridSample},
      {"avg_pool1d", Pooling(AveragePool, 1)},
      {"avg_pool2d", Pooling(AveragePool, 2)},
      {"avg_pool3d", Pooling(AveragePool, 3)},
      {"adaptive_avg_pool1d", TranslateAdaptiveAverage},
      {"adaptive_avg_pool2d", TranslateAdaptiveAverage},
      {"_adaptive_avg_pool2d", TranslateAdaptiveAverage},
      {"adaptive_avg_pool3d", TranslateAdaptiveAverage},
      {"_adaptive_avg_pool3d", TranslateAdaptiveAverage},
      {"upsample_nearest1d", nearest},
      {"upsample_nearest2d", nearest},
      {"upsample_nearest3d", nearest},
      {"_upsample_nearest_exact1d", centered},
      {"_upsample_nearest_exact2d", centered},
      {"_upsample_nearest_exact3d", centered},
      {"upsample_linear1d", linear},
      {"upsample_bilinear2d", linear},
      {"upsample_trilinear3d", linear},
      {"upsample_bicubic2d", Resizing({"cubic", "half_pixel", "", /*cubic_coefficient=*/-0.75})},
  };
}

}  // namespace pipeshard::aten
