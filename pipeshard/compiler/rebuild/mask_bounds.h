// What can be proved about a value that is added to attention's scores.
#pragma once

#include <map>
#include <tuple>

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/plan/kernels/bounds.h"

namespace pipeshard {

struct MaskBounds {
  Bounds past;    // Where the key's position is at most the query's.
  Bounds future;  // Everywhere else. Negative infinity if there is no such place.
};

// Bounds are carried through pointwise ops for whole rectangles of queries and keys, so a mask that
// is computed from positions is never built: the work is close to linear in the length.
class MaskAnalysis {
 public:
  // `bias` broadcasts to [..., queries, keys]. All calls must be about one module.
  const MaskBounds& Of(Value bias, int64_t queries, int64_t keys);

 private:
  std::map<std::tuple<int, int64_t, int64_t>, MaskBounds> known_;
};

}  // namespace pipeshard
