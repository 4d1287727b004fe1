// Ops over images, which are [batch, channels, height, width], or [batch, channels, length].
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// How a window slides. Each list has an entry for each axis after the channels, or else is empty.
struct Sliding {
  std::vector<int64_t> strides = {};      // By default 1.
  std::vector<int64_t> dilations = {};    // By default 1.
  std::vector<int64_t> pads_before = {};  // By default 0.
  std::vector<int64_t> pads_after = {};
};

struct ConvolutionOptions {
  Sliding sliding = {};
  int64_t groups = 1;
  Value bias = {};  // [out]
};

// The weight is [out, in / groups, window...], as in PyTorch.
Value Convolution(Value x, Value weight, const ConvolutionOptions& options = {});
// The weight is [in, out / groups, window...]. The pads are cut from the result, and
// `output_padding` lengthens it at the end of each axis.
Value TransposedConvolution(Value x, Value weight, const ConvolutionOptions& options = {},
                            const std::vector<int64_t>& output_padding = {});

struct PoolingOptions {
  Sliding sliding = {};
  bool ceil_mode = false;       // A last window may hang over the end of the padding.
  bool counts_padding = false;  // In the divisor of an average.
};

// Of equal maxima, the first takes the gradient.
Value MaxPool(Value x, const Shape& window, const PoolingOptions& options = {});
Value AveragePool(Value x, const Shape& window, const PoolingOptions& options = {});

// Normalizes each group of channels of each row. The scale and the bias are [channels].
Value GroupNorm(Value x, int64_t groups, Value scale, Value bias, double epsilon = 1e-5);

}  // namespace pipeshard
