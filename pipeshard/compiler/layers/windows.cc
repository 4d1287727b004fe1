#include "pipeshard/compiler/layers/windows.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/scatter.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

constexpr int64_t kMostListedPositions = 1 << 22;

int64_t EntryOr(const Shape& list, size_t axis, int64_t absent) {
  return list.empty() ? absent : list[axis];
}

// [windows, taps]. A shorter window repeats its first position.
Value TableOf(Module& module, const Windows& windows) {
  if (windows.empty() || std::ranges::any_of(windows, &std::vector<int64_t>::empty))
    return module.Fail("it has a window without elements, or too many windows");
  const int64_t taps = std::ssize(std::ranges::max(windows, {}, &std::vector<int64_t>::size));
  Array table(TensorType{DType::kInt64, {std::ssize(windows), taps}});
  for (int64_t i = 0; i < table.size(); ++i) {
    const std::vector<int64_t>& window = windows[i / taps];
    table[i] = static_cast<double>(window[i % taps < std::ssize(window) ? i % taps : 0]);
  }
  return AddConstant(module, table);
}

}  // namespace

std::vector<Windows> SlidingWindows(Value x, const Shape& window, const Sliding& sliding,
                                    const Shape& pooled) {
  std::vector<Windows> axes(window.size());
  for (size_t axis = 0; axis < window.size(); ++axis) {
    const int64_t count = pooled.rbegin()[std::ssize(window) - 1 - static_cast<int64_t>(axis)];
    for (int64_t i = 0; i < count && count * window[axis] <= kMostListedPositions; ++i) {
      std::vector<int64_t>& own = axes[axis].emplace_back();
      for (int64_t tap = 0; tap < window[axis]; ++tap) {
        const int64_t position = i * EntryOr(sliding.strides, axis, 1) +
                                 tap * EntryOr(sliding.dilations, axis, 1) -
                                 EntryOr(sliding.pads_before, axis, 0);
        if (position >= 0 && position < x.dim(2 + static_cast<int>(axis))) own.push_back(position);
      }
    }
  }
  return axes;
}

Windows AdaptiveWindows(int64_t size, int64_t parts) {
  Windows windows(parts);
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t i = part * size / parts; i < CeilDiv((part + 1) * size, parts); ++i)
      windows[part].push_back(i);
  }
  return windows;
}

Sorted LargestInWindows(Value x, const std::vector<Windows>& axes) {
  Module& module = Module::Of(x);
  Value places = Zeros(module, {DType::kInt64, x.shape()});
  int64_t stride = 1;
  for (int axis = x.rank() - 1; axis >= x.rank() - std::ssize(axes); --axis) {
    const Value table = TableOf(module, axes.rbegin()[x.rank() - 1 - axis]);
    if (!table.valid() || !x.valid()) return {};
    Shape shape = x.shape();
    shape[axis] = table.dim(0);
    const Value taps = Locate(TakeAlong(Detach(x), table, axis, /*wrap_negative=*/false), Largest,
                              axis + 1, /*last=*/false);
    const Value firsts =
        Positions(module, table.dim(0), axis, x.rank()) * static_cast<double>(table.dim(1));
    const Value at =
        Take(Reshape(table, {-1}), Reshape(taps, shape) + firsts, 0, /*wrap_negative=*/false);
    if (!at.valid()) return {};
    places = GatherElements(places, at, axis, /*wrap_negative=*/false) +
             at * static_cast<double>(stride);
    stride *= x.dim(axis);
    x = GatherElements(x, at, axis, /*wrap_negative=*/false);
  }
  return {x, places};
}

Value WindowSizes(Module& module, const std::vector<Windows>& axes) {
  Value product = Scalar(module, DType::kFloat32, 1);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Array sizes(TensorType{DType::kFloat32,
                           Joined({std::ssize(axes[axis])}, Shape(axes.size() - 1 - axis, 1))});
    for (int64_t i = 0; i < sizes.size(); ++i) sizes[i] = static_cast<double>(axes[axis][i].size());
    product = product * AddConstant(module, sizes);
  }
  return product;
}

Value FoldPatches(Value patches, const Shape& image, const Shape& window, const Sliding& sliding) {
  Module& module = Module::Of(patches);
  const int axes = static_cast<int>(image.size());
  Shape padded;
  Value places = Scalar(module, DType::kInt64, 0);  // [taps..., positions...]
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t stride = EntryOr(sliding.strides, axis, 1);
    const int64_t dilation = EntryOr(sliding.dilations, axis, 1);
    padded.push_back(EntryOr(sliding.pads_before, axis, 0) + image[axis] +
                     EntryOr(sliding.pads_after, axis, 0));
    const int64_t room = padded[axis] - (window[axis] - 1) * dilation - 1;
    if (room < 0) return module.Fail("its window does not fit the image");
    places =
        places * static_cast<double>(padded[axis]) +
        Positions(module, window[axis], axis, 2 * axes) * static_cast<double>(dilation) +
        Positions(module, room / stride + 1, axes + axis, 2 * axes) * static_cast<double>(stride);
  }
  if (!places.valid() || patches.rank() != 3 || patches.dim(1) % NumElements(window) != 0 ||
      patches.dim(2) != SizeOfDims(places, axes, 2 * axes)) {
    return module.Fail("its patches do not suit the image and the window");
  }
  const Shape planes = {patches.dim(0), patches.dim(1) / NumElements(window)};
  const Shape terms = Joined(planes, {NumElements(places.shape())});
  Value sums = ScatterElements(
      Zeros(module, {patches.dtype(), Joined(planes, {NumElements(padded)})}),
      Broadcast(Reshape(places, {-1}), terms), Reshape(patches, terms), {2, Combining::kAdd});
  sums = Reshape(sums, Joined(planes, padded));
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t before = EntryOr(sliding.pads_before, axis, 0);
    sums = Slice(sums, 2 + axis, before, before + image[axis]);
  }
  return sums;
}

}  // namespace pipeshard
