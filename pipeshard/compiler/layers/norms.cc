#include "pipeshard/compiler/layers/norms.h"

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

namespace {

Value AsRows(Value x, int axis) {
  Shape shape = Dims(x, 0, axis);
  shape.push_back(SizeOfDims(x, axis, x.rank()));
  return Reshape(x, shape);
}

Value PerColumn(Value given, Value x, int axis) {
  return Reshape(Broadcast(given, Dims(x, axis, x.rank())), {SizeOfDims(x, axis, x.rank())});
}

}  // namespace

Value LayerNormFrom(int axis, Value x, Value scale, Value bias, double epsilon) {
  const Value rows = AsRows(x, axis);
  scale = PerColumn(scale, x, axis);
  return Reshape(LayerNorm(rows, scale, PerColumn(bias, x, axis), epsilon), x.shape());
}

Value RmsNormFrom(int axis, Value x, Value scale, double epsilon) {
  const Value rows = AsRows(x, axis);
  return Reshape(RmsNorm(rows, PerColumn(scale, x, axis), epsilon), x.shape());
}

Value FixedBatchNorm(Value x, const ChannelStatistics& channels, double epsilon) {
  Shape shape(std::max(x.rank() - 1, 1), 1);
  shape[0] = x.dim(1);
  const Value scale = Reshape(channels.scale, shape);
  const Value bias = Reshape(channels.bias, shape);
  const Value mean = Reshape(channels.mean, shape);
  const Value gain = scale / Sqrt(Reshape(channels.variance, shape) + epsilon);
  return (x - mean) * gain + bias;
}

BatchMoments::BatchMoments(Value x) {
  std::vector<int> axes = {0};
  for (int axis = 2; axis < x.rank(); ++axis) axes.push_back(axis);
  const Value center = Mean(x, axes);
  // The deviations sum to zero, so no gradient would pass through their center.
  const Value deviation = x - Detach(center);
  mean = Reshape(center, {x.dim(1)});
  variance = Reshape(Mean(deviation * deviation, axes), {x.dim(1)});
  count = static_cast<double>(NumElements(x.shape())) / static_cast<double>(x.dim(1));
}

Value BatchMoments::NextMean(Value running, double share) const {
  return running * (1 - share) + Detach(mean) * share;
}

Value BatchMoments::NextVariance(Value running, double share, bool is_unbiased) const {
  return running * (1 - share) +
         Detach(variance) * (share * (is_unbiased ? count / (count - 1) : 1));
}

}  // namespace pipeshard
