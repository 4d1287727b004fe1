// Group normalization, from layer normalization.
#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/compiler/ops/emit.h"

namespace pipeshard {

Value GroupNorm(Value x, int64_t groups, Value scale, Value bias, double epsilon) {
  if (x.rank() < 2 || groups < 1 || x.dim(1) % groups != 0) {
    return Refuse("group_norm", {x},
                  absl::StrCat("the channels do not divide into ", groups, " groups"));
  }
  if (scale.shape() != Shape{x.dim(1)} || bias.shape() != scale.shape()) {
    return Refuse("group_norm", {x, scale, bias}, "it takes a scale and a bias for each channel");
  }
  const int64_t width = NumElements(absl::MakeConstSpan(x.shape()).subspan(1)) / groups;
  const Value rows = Reshape(x, {x.dim(0), groups, width});
  const Value ones = Broadcast(ScalarLike(x, 1), {width});
  const Value normalized = Reshape(LayerNorm(rows, ones, {}, epsilon), x.shape());
  Shape per_channel(x.rank() - 1, 1);
  per_channel[0] = x.dim(1);
  return normalized * Reshape(scale, per_channel) + Reshape(bias, per_channel);
}

}  // namespace pipeshard
