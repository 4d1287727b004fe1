#include "pipeshard/compiler/layers/volumes.h"

#include <algorithm>

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/scatter.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

constexpr int kVolumeRank = 5;
constexpr int kDepthAxis = 2;

Shape WithoutDepth(const Shape& sizes) {
  return sizes.empty() ? sizes : Shape(sizes.begin() + 1, sizes.end());
}

Sliding InPlanes(const Sliding& sliding) {
  return {WithoutDepth(sliding.strides), WithoutDepth(sliding.dilations),
          WithoutDepth(sliding.pads_before), WithoutDepth(sliding.pads_after)};
}

struct AlongDepth {
  explicit AlongDepth(const Sliding& sliding)
      : stride(sliding.strides.empty() ? 1 : sliding.strides[0]),
        dilation(sliding.dilations.empty() ? 1 : sliding.dilations[0]),
        before(sliding.pads_before.empty() ? 0 : sliding.pads_before[0]),
        after(sliding.pads_after.empty() ? 0 : sliding.pads_after[0]) {}

  // With the limit that planes have too.
  bool Suits(int64_t taps) const {
    constexpr int64_t kMostExtent = 1 << 16;
    return std::min({stride, dilation, taps}) >= 1 && std::min(before, after) >= 0 &&
           std::max({stride, dilation, taps, before, after}) <= kMostExtent;
  }
  int64_t Span(int64_t taps) const { return (taps - 1) * dilation + 1; }

  int64_t stride;
  int64_t dilation;
  int64_t before;
  int64_t after;
};

bool AreVolumes(Value x, Value weight) {
  return x.rank() == kVolumeRank && weight.rank() == kVolumeRank;
}

}  // namespace

// The planes that a window covers become channels.
Value ConvolutionOfAnyRank(Value x, Value weight, const ConvolutionOptions& options) {
  if (!AreVolumes(x, weight)) return Convolution(x, weight, options);
  const AlongDepth along(options.sliding);
  const int64_t taps = weight.dim(kDepthAxis);
  if (!along.Suits(taps) || along.before + x.dim(kDepthAxis) + along.after < along.Span(taps))
    return Refuse("convolution", {x, weight}, "its window does not fit the depth");
  const Value padded = Pad(x, kDepthAxis, along.before, along.after);
  const int64_t depth = (padded.dim(kDepthAxis) - along.Span(taps)) / along.stride + 1;
  const Value planes = Positions(Module::Of(x), depth, 0, 2) * static_cast<double>(along.stride) +
                       Positions(Module::Of(x), taps, 1, 2) * static_cast<double>(along.dilation);
  const Value windows =
      SwapAxes(TakeAlong(padded, planes, kDepthAxis, /*wrap_negative=*/false), 1, kDepthAxis);
  const Value y = Convolution(
      Reshape(windows, {x.dim(0) * depth, x.dim(1) * taps, x.dim(3), x.dim(4)}),
      Reshape(weight, {weight.dim(0), weight.dim(1) * taps, weight.dim(3), weight.dim(4)}),
      {InPlanes(options.sliding), options.groups, options.bias});
  if (!y.valid()) return y;
  return SwapAxes(Reshape(y, Joined({x.dim(0), depth}, Dims(y, 1, 4))), 1, kDepthAxis);
}

// Each plane gives one for each tap along the depth, and those that meet are added.
Value TransposedConvolutionOfAnyRank(Value x, Value weight, const ConvolutionOptions& options,
                                     const Shape& output_padding) {
  if (!AreVolumes(x, weight)) return TransposedConvolution(x, weight, options, output_padding);
  const AlongDepth along(options.sliding);
  const int64_t taps = weight.dim(kDepthAxis);
  const int64_t given = x.dim(kDepthAxis);
  const int64_t extra = output_padding.empty() ? 0 : output_padding[0];
  if (!along.Suits(taps) || given == 0 || extra < 0 ||
      extra >= std::max(along.stride, along.dilation))
    return Refuse("convolution", {x, weight}, "its window does not fit the depth");
  const Value y = TransposedConvolution(
      Reshape(SwapAxes(x, 1, kDepthAxis), {x.dim(0) * given, x.dim(1), x.dim(3), x.dim(4)}),
      Reshape(weight, {weight.dim(0), weight.dim(1) * taps, weight.dim(3), weight.dim(4)}),
      {InPlanes(options.sliding), options.groups}, WithoutDepth(output_padding));
  if (!y.valid()) return y;
  Module& module = Module::Of(x);
  const Shape rows = {x.dim(0), y.dim(1) / taps};
  const Shape plane = Dims(y, 2, 4);
  const Value terms =
      Reshape(SwapAxes(Reshape(y, Joined({rows[0], given, rows[1], taps}, plane)), 1, kDepthAxis),
              Joined(rows, {given * taps}, plane));
  const Value places = Positions(module, given, 0, 2) * static_cast<double>(along.stride) +
                       Positions(module, taps, 1, 2) * static_cast<double>(along.dilation);
  const int64_t depth = (given - 1) * along.stride + along.Span(taps) + extra;
  const Value sums =
      ScatterElements(Zeros(module, {DType::kFloat32, Joined(rows, {depth}, plane)}),
                      Broadcast(Reshape(places, {given * taps, 1, 1}), terms.shape()), terms,
                      {kDepthAxis, Combining::kAdd});
  const Value kept = Slice(sums, kDepthAxis, along.before, depth - along.after);
  return options.bias.valid() ? kept + Reshape(options.bias, {rows[1], 1, 1, 1}) : kept;
}

// The planes first, so that of equal maxima the first still wins.
Value PoolOfAnyRank(decltype(MaxPool)* pool, Value x, const Shape& window,
                    const PoolingOptions& options) {
  if (x.rank() != kVolumeRank || window.size() != 3) return pool(x, window, options);
  PoolingOptions own = options;
  own.sliding = InPlanes(options.sliding);
  const Value planes = pool(Reshape(x, {x.dim(0), x.dim(1) * x.dim(2), x.dim(3), x.dim(4)}),
                            WithoutDepth(window), own);
  if (!planes.valid()) return planes;
  const AlongDepth along(options.sliding);
  own.sliding = {{along.stride, 1}, {along.dilation, 1}, {along.before, 0}, {along.after, 0}};
  const Value y =
      pool(Reshape(planes, Joined(Dims(x, 0, 3), {SizeOfDims(planes, 2, 4)})), {window[0], 1}, own);
  return y.valid() ? Reshape(y, Joined(Dims(y, 0, 3), Dims(planes, 2, 4))) : y;
}

}  // namespace pipeshard
