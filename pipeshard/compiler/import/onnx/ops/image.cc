// Convolutions, poolings, and other ops over the channels of images.
#include "pipeshard/compiler/image_ops.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/volumes.h"
#include "pipeshard/compiler/layers/windows.h"
#include "pipeshard/plan/kernels/window.h"

namespace pipeshard::onnx {
namespace {

// An attribute with `count` entries from `least` to `most`, all `least` if it is absent.
absl::StatusOr<Shape> ListOf(OnnxNode& node, const char* name, size_t count, int64_t least,
                             int64_t most = kMaxWindowExtent) {
  const AttributeProto* attribute = node.Attribute(name);
  if (attribute == nullptr) return Shape(count, least);
  Shape list(attribute->ints().begin(), attribute->ints().end());
  const auto is_allowed = [&](int64_t entry) { return entry >= least && entry <= most; };
  if (list.size() == count && std::ranges::all_of(list, is_allowed)) return list;
  return InvalidArgument("its attribute '", name, "' must have ", count, " entries from ", least,
                         " to ", most);
}

enum class AutoPad { kNotSet, kValid, kSameUpper, kSameLower };

// The attributes of a window.
struct Geometry {
  bool keeps_size() const {
    return auto_pad == AutoPad::kSameUpper || auto_pad == AutoPad::kSameLower;
  }
  // The length that so many positions of the window cover.
  int64_t Covered(size_t axis, int64_t positions) const {
    return (positions - 1) * sliding.strides[axis] + (sizes[axis] - 1) * sliding.dilations[axis] +
           1;
  }
  void SharePadding(size_t axis, int64_t total) {
    sliding.pads_before[axis] = auto_pad == AutoPad::kSameUpper ? total / 2 : total - total / 2;
    sliding.pads_after[axis] = total - sliding.pads_before[axis];
  }

  Shape image;  // Its sides.
  Shape sizes;
  Sliding sliding;
  AutoPad auto_pad = AutoPad::kNotSet;
};

absl::StatusOr<Sliding> ReadSliding(OnnxNode& node, size_t axes) {
  Sliding sliding;
  ASSIGN_OR_RETURN(sliding.strides, ListOf(node, "strides", axes, 1));
  ASSIGN_OR_RETURN(sliding.dilations, ListOf(node, "dilations", axes, 1));
  ASSIGN_OR_RETURN(const Shape pads, ListOf(node, "pads", 2 * axes, 0));
  sliding.pads_before.assign(pads.begin(), pads.begin() + axes);
  sliding.pads_after.assign(pads.begin() + axes, pads.end());
  return sliding;
}

absl::StatusOr<Shape> ReadWindow(OnnxNode& node, size_t axes) {
  ASSIGN_OR_RETURN(Shape stated, ListOf(node, "kernel_shape", axes, 1));
  const bool is_stated = node.Attribute("kernel_shape") != nullptr;
  const Value weight = node.Input(1);
  if (!weight.valid()) {
    if (!is_stated) return InvalidArgument("it lacks the attribute 'kernel_shape'");
    return stated;
  }
  Shape sizes = Dims(weight, 2, weight.rank());
  if (sizes.size() == axes && (!is_stated || stated == sizes) &&
      std::ranges::max(sizes) <= kMaxWindowExtent) {
    return sizes;
  }
  return InvalidArgument("a weight of shape ", ShapeToString(weight.shape()),
                         " does not suit its input or its 'kernel_shape'");
}

absl::StatusOr<Geometry> ReadGeometry(OnnxNode& node) {
  const Value x = node.Input(0);
  if (x.rank() < 3 || x.rank() > 5) {
    return InvalidArgument("only 1-D to 3-D are supported, but its input is ",
                           ShapeToString(x.shape()));
  }
  Geometry geometry = {.image = Dims(x, 2, x.rank())};
  if (std::ranges::max(geometry.image) > kMaxImageSide) {
    return InvalidArgument("a side of its input is past the limit of ", kMaxImageSide);
  }
  const size_t axes = geometry.image.size();
  ASSIGN_OR_RETURN(geometry.sizes, ReadWindow(node, axes));
  ASSIGN_OR_RETURN(geometry.sliding, ReadSliding(node, axes));
  const Shape pads = Joined(geometry.sliding.pads_before, geometry.sliding.pads_after);
  const std::array<std::string, 4> names = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"};
  const std::string name = node.String("auto_pad", names[0]);
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return InvalidArgument("auto_pad '", name, "' is not supported");
  geometry.auto_pad = static_cast<AutoPad>(found - names.begin());
  if (geometry.auto_pad != AutoPad::kNotSet && std::ranges::max(pads) > 0) {
    return InvalidArgument("it has both 'auto_pad' and 'pads'");
  }
  return geometry;
}

// For all but a transposed convolution.
absl::StatusOr<Geometry> ReadPaddedGeometry(OnnxNode& node) {
  ASSIGN_OR_RETURN(Geometry geometry, ReadGeometry(node));
  for (size_t axis = 0; geometry.keeps_size() && axis < geometry.image.size(); ++axis) {
    const int64_t length = geometry.image[axis];
    const int64_t covered = geometry.Covered(axis, CeilDiv(length, geometry.sliding.strides[axis]));
    geometry.SharePadding(axis, std::max<int64_t>(covered - length, 0));
  }
  return geometry;
}

Translated TranslateConv(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Geometry geometry, ReadPaddedGeometry(node));
  return ConvolutionOfAnyRank(node.Input(0), node.Input(1),
                              {geometry.sliding, node.Int("group", 1), node.Input(2)});
}

Translated TranslateConvTranspose(OnnxNode& node) {
  ASSIGN_OR_RETURN(Geometry geometry, ReadGeometry(node));
  const size_t axes = geometry.image.size();
  ASSIGN_OR_RETURN(Shape output_padding, ListOf(node, "output_padding", axes, 0));
  ASSIGN_OR_RETURN(const Shape stated, ListOf(node, "output_shape", axes, 1, kMaxImageSide));
  const bool is_stated = node.Attribute("output_shape") != nullptr;
  for (size_t axis = 0; (is_stated || geometry.keeps_size()) && axis < axes; ++axis) {
    const int64_t length = geometry.image[axis];
    const int64_t wanted = is_stated ? stated[axis] : length * geometry.sliding.strides[axis];
    const int64_t excess = geometry.Covered(axis, length) + output_padding[axis] - wanted;
    geometry.SharePadding(axis, std::max<int64_t>(excess, 0));
    output_padding[axis] += std::max<int64_t>(-excess, 0);
  }
  return TransposedConvolutionOfAnyRank(node.Input(0), node.Input(1),
                                        {geometry.sliding, node.Int("group", 1), node.Input(2)},
                                        output_padding);
}

// They count through the whole input.
Value PlacesOfMaxima(Value x, const Geometry& geometry, const Shape& pooled) {
  const Value planes =
      Positions(Module::Of(x), x.dim(0), 0, x.rank()) * static_cast<double>(x.dim(1)) +
      Positions(Module::Of(x), x.dim(1), 1, x.rank());
  return LargestInWindows(x, SlidingWindows(x, geometry.sizes, geometry.sliding, pooled)).places +
         planes * static_cast<double>(NumElements(geometry.image));
}

Translated TranslateCol2Im(OnnxNode& node) {
  ASSIGN_OR_RETURN(const Shape image, node.KnownInts(1));
  ASSIGN_OR_RETURN(const Shape window, node.KnownInts(2));
  const size_t axes = image.size();
  const auto is_extent = [](int64_t size) { return size >= 1 && size <= kMaxWindowExtent; };
  if (axes < 1 || axes > 3 || window.size() != axes ||
      !std::ranges::all_of(Joined(image, window), is_extent)) {
    return InvalidArgument("its image and block must have 1 to 3 sides from 1 to ",
                           kMaxWindowExtent);
  }
  ASSIGN_OR_RETURN(const Sliding sliding, ReadSliding(node, axes));
  return FoldPatches(node.Input(0), image, window, sliding);
}

Translated TranslatePool(OnnxNode& node, bool takes_max) {
  ASSIGN_OR_RETURN(const Geometry geometry, ReadPaddedGeometry(node));
  // With auto_pad, ONNX's formulas give the same size in either mode.
  PoolingOptions options = {
      .sliding = geometry.sliding,
      .ceil_mode = node.Int("ceil_mode", 0) != 0 && geometry.auto_pad == AutoPad::kNotSet};
  if (takes_max) {
    const Value y = PoolOfAnyRank(MaxPool, node.Input(0), geometry.sizes, options);
    const bool is_row_major = node.Int("storage_order", 0) == 0;
    if (y.valid() && node.proto().output_size() > 1 && is_row_major)
      node.AddOutput(PlacesOfMaxima(node.Input(0), geometry, y.shape()));
    return y;
  }
  options.counts_padding = node.Int("count_include_pad", 0) != 0;
  return PoolOfAnyRank(AveragePool, node.Input(0), geometry.sizes, options);
}

Translated TranslateGlobalPool(OnnxNode& node, bool takes_max) {
  const Value x = node.Input(0);
  std::vector<int> sides = Axes(x.rank());
  std::erase_if(sides, [](int axis) { return axis < 2; });
  return takes_max ? Reduce(x, proto::Reduce::MAX, sides) : Mean(x, sides);
}

Translated TranslateInstanceNormalization(OnnxNode& node) {
  return GroupNorm(node.Input(0), node.Input(0).dim(1), node.Input(1), node.Input(2),
                   node.Float("epsilon", 1e-5));
}

Translated TranslateGroupNormalization(OnnxNode& node) {
  node.Ignore("stash_type");
  const Value x = node.Input(0);
  const int64_t groups = node.Int("num_groups", 0);
  // Before opset 21, the channels of a group share their scale and bias.
  const auto per_channel = [&](Value value) {
    if (groups < 1 || value.shape() != Shape{groups} || x.dim(1) % groups != 0) return value;
    return Reshape(Broadcast(Reshape(value, {groups, 1}), {groups, x.dim(1) / groups}), {x.dim(1)});
  };
  const Value scale = per_channel(node.Input(1));
  const Value bias = per_channel(node.Input(2));
  return GroupNorm(x, groups, scale, bias, node.Float("epsilon", 1e-5));
}

absl::StatusOr<int64_t> BlockSize(OnnxNode& node) {
  const int64_t size = node.Int("blocksize", 0);
  if (node.Input(0).rank() == 4 && size >= 1 && size <= kMaxWindowExtent) return size;
  return InvalidArgument("it takes four axes, and a 'blocksize' from 1 to ", kMaxWindowExtent);
}

Translated TranslateDepthToSpace(OnnxNode& node) {
  ASSIGN_OR_RETURN(const int64_t size, BlockSize(node));
  const std::string mode = node.String("mode", "DCR");
  if (mode != "DCR" && mode != "CRD") return InvalidArgument("mode '", mode, "' is not supported");
  const Value x = node.Input(0);
  if (x.dim(1) == 0 || x.dim(1) % (size * size) != 0) {
    return InvalidArgument(x.dim(1), " channels do not fill blocks of ", size, "x", size);
  }
  const auto [n, c, h, w] = std::array{x.dim(0), x.dim(1) / (size * size), x.dim(2), x.dim(3)};
  const Value blocks = mode == "DCR"
                           ? Transpose(Reshape(x, {n, size, size, c, h, w}), {0, 3, 4, 1, 5, 2})
                           : Transpose(Reshape(x, {n, c, size, size, h, w}), {0, 1, 4, 2, 5, 3});
  return Reshape(blocks, {n, c, h * size, w * size});
}

Translated TranslateSpaceToDepth(OnnxNode& node) {
  ASSIGN_OR_RETURN(const int64_t size, BlockSize(node));
  const Value x = node.Input(0);
  if (x.dim(2) * x.dim(3) == 0 || x.dim(2) % size != 0 || x.dim(3) % size != 0) {
    return InvalidArgument(ShapeToString(x.shape()), " does not divide into blocks of ", size, "x",
                           size);
  }
  const auto [n, c, h, w] = std::array{x.dim(0), x.dim(1), x.dim(2) / size, x.dim(3) / size};
  const Value blocks = Transpose(Reshape(x, {n, c, h, size, w, size}), {0, 3, 5, 1, 2, 4});
  return Reshape(blocks, {n, size * size * c, h, w});
}

}  // namespace

OpTable ImageOps() {
  const auto with = [](Translated (*translate)(OnnxNode&, bool), bool takes_max) {
    return OpEntry{1, 1, [=](OnnxNode& node) { return translate(node, takes_max); }};
  };
  return {
      {"Conv", {2, 3, TranslateConv}},
      {"ConvTranspose", {2, 3, TranslateConvTranspose}},
      {"Col2Im", {3, 3, TranslateCol2Im, 1}},
      {"MaxPool", with(TranslatePool, true)},
      {"AveragePool", with(TranslatePool, false)},
      {"GlobalMaxPool", with(TranslateGlobalPool, true)},
      {"GlobalAveragePool", with(TranslateGlobalPool, false)},
      {"InstanceNormalization", {3, 3, TranslateInstanceNormalization}},
      {"GroupNormalization", {3, 3, TranslateGroupNormalization}},
      {"DepthToSpace", {1, 1, TranslateDepthToSpace}},
      {"SpaceToDepth", {1, 1, TranslateSpaceToDepth}},
  };
}

}  // namespace pipeshard::onnx
