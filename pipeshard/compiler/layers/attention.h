// What surrounds attention, for every front end.
#pragma once

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// From [batch, length, heads * width] to [batch, heads, length, width], and back.
Value SplitHeads(Value x, int64_t heads);
Value JoinHeads(Value x);

// For attention in pieces. `scores` have had `mask` added, and a query that sees no key gives
// zeros.
Value SoftmaxOfSeenKeys(Value scores, Value mask);

// `x` broadcasts to `from` and two more dimensions. The result is the same for a tensor that was
// reshaped to begin with `to`, and repeats no more than it must.
Value WithLeading(Value x, const Shape& from, const Shape& to);

// Turns pairs of x[..., width] by angles[..., width / 2]. A pair is two neighbours if they are
// `interleaved`, and else has one element in each half.
Value Rotate(Value x, Value cosine, Value sine, bool interleaved);

}  // namespace pipeshard
