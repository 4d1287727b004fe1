// Norms in the forms that models have, over the ops that take one axis.
#pragma once

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// Over every axis from `axis` on. The scale and the optional bias broadcast to those.
Value LayerNormFrom(int axis, Value x, Value scale, Value bias, double epsilon);
Value RmsNormFrom(int axis, Value x, Value scale, double epsilon);

// Each has a number for each channel.
struct ChannelStatistics {
  Value scale;
  Value bias;
  Value mean;
  Value variance;
};

// Batch norm in evaluation mode, of x[batch, channels, ...].
Value FixedBatchNorm(Value x, const ChannelStatistics& channels, double epsilon);

// What batch norm in training mode takes in their place.
struct BatchMoments {
  explicit BatchMoments(Value x);

  // The running statistics after this batch, which counts for `share` of them.
  Value NextMean(Value running, double share) const;
  Value NextVariance(Value running, double share, bool is_unbiased) const;

  Value mean;
  Value variance;
  double count = 0;  // Of a channel's elements.
};

}  // namespace pipeshard
