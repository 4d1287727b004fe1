// How the window of a convolution or a pooling slides. The compiler and the back ends share this.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// The limit of a window's extent, stride and padding, and that of a side of an image.
inline constexpr int64_t kMaxWindowExtent = int64_t{1} << 16;
inline constexpr int64_t kMaxImageSide = int64_t{1} << 28;

// Along one dimension. A negative padding leaves elements out.
struct WindowAxis {
  bool IsWithinLimits() const;
  int64_t extent() const { return (size - 1) * dilation + 1; }
  // How far the window can move within an input of that length. Negative if it does not fit.
  int64_t Travel(int64_t length) const { return length + pad_before + pad_after - extent(); }
  // The index in the input that a tap of the window reads at a position. It may be in the padding.
  int64_t Source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - pad_before;
  }
  // How many taps at a position read the input, or else the input or its padding.
  int64_t TapsInside(int64_t position, int64_t length, bool with_padding) const;

  // The elements of the padded input that lie a whole number of strides apart form a phase. Taps
  // take turns at this many of them.
  int64_t phases() const { return std::min(size, stride / std::gcd(stride, dilation)); }
  // Where in its phase a tap begins.
  int64_t Shift(int64_t tap) const { return (tap - tap % phases()) * dilation / stride; }
  int64_t PhaseLength(int64_t positions) const { return positions + Shift(size - 1); }

  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;
};

// Down the rows, and along them.
using WindowAxes = std::array<WindowAxis, 2>;

proto::Window ToProto(const WindowAxes& axes);

// A convolution or a pooling, in any direction. A pooling has one group of one channel.
struct WindowedShape {
  int64_t taps() const { return window[0].size * window[1].size; }
  int64_t positions() const { return output[0] * output[1]; }
  // Whether the channels are too few for a matrix product, as in a depthwise convolution.
  bool IsPlanewise() const { return input_channels == 1 && output_channels <= 4; }

  WindowAxes window;
  std::array<int64_t, 2> input = {};
  std::array<int64_t, 2> output = {};
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t input_channels = 1;  // Of each group.
  int64_t output_channels = 1;
};

// The window of a convolution, a pooling or one of their gradients; for other kernels, null.
const proto::Window* WindowOf(const proto::Kernel& kernel);

// The kernel's views must fit its signature, and its window must have two entries in each list.
WindowedShape WindowedShapeOf(const proto::Kernel& kernel);

// Whether such a kernel's window is within the limits, and takes as many positions as its views
// have. Only a pooling's last position may hang over the padding.
bool WindowFitsViews(const proto::Kernel& kernel);

}  // namespace pipeshard
