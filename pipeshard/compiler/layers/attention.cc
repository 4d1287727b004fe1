#include "pipeshard/compiler/layers/attention.h"

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

Value SplitHeads(Value x, int64_t heads) {
  return SwapAxes(Reshape(x, {x.dim(0), x.dim(1), heads, -1}), 1, 2);
}

Value JoinHeads(Value x) { return Reshape(SwapAxes(x, 1, 2), {x.dim(0), x.dim(2), -1}); }

Value SoftmaxOfSeenKeys(Value scores, Value mask) {
  const Value zero = ScalarLike(scores, 0);
  const Value is_blind = Equal(Largest(WithRank(mask, 1), {-1}), ScalarLike(zero, -INFINITY));
  return Select(is_blind, zero, Softmax(Select(is_blind, zero, scores)));
}

Value WithLeading(Value x, const Shape& from, const Shape& to) {
  x = WithRank(x, static_cast<int>(from.size()) + 2);
  Shape repeated = x.shape();
  Shape reshaped(to.size(), 1);
  // Runs of dimensions with equally many elements map to each other.
  for (size_t i = 0, k = 0; i < from.size();) {
    const size_t first = i;
    const size_t first_to = k;
    bool varies = x.shape()[i] > 1;
    for (int64_t left = from[i++], right = 1; left != right;) {
      if (right < left) {
        right *= to[k++];
      } else {
        varies |= x.shape()[i] > 1;
        left *= from[i++];
      }
    }
    if (!varies) continue;
    for (size_t dim = first; dim < i; ++dim) repeated[dim] = from[dim];
    for (size_t dim = first_to; dim < k; ++dim) reshaped[dim] = to[dim];
  }
  reshaped.insert(reshaped.end(), {x.dim(-2), x.dim(-1)});
  return Reshape(Broadcast(x, repeated), reshaped);
}

Value Rotate(Value x, Value cosine, Value sine, bool interleaved) {
  Shape pairs = Dims(x, 0, x.rank() - 1);
  Shape halves = pairs;
  halves.push_back(x.dim(-1) / 2);
  pairs.insert(pairs.end(), {interleaved ? halves.back() : 2, interleaved ? 2 : halves.back()});
  const int axis = interleaved ? x.rank() : x.rank() - 1;
  const Value first = Slice(Reshape(x, pairs), axis, 0, 1);
  const Value second = Slice(Reshape(x, pairs), axis, 1, 2);
  const Value a = Reshape(first, halves);
  const Value b = Reshape(second, halves);
  return Reshape(Concat({Reshape(a * cosine - b * sine, first.shape()),
                         Reshape(a * sine + b * cosine, first.shape())},
                        axis),
                 x.shape());
}

}  // namespace pipeshard
