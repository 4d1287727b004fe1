// Which keys and values of an attention a live query can weigh.
#pragma once

#include <map>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/liveness/live_set.h"

namespace pipeshard {

// All calls must be about one module. Layers with equal masks get the very same value, so a deep
// model needs no more of them than a shallow one.
class SeenKeys {
 public:
  // Bools [batch or 1,1,keys,1], or an invalid value for all keys. The mask must not depend on
  // weights. `queries` is a set of the attention's queries.
  Value Find(const AttentionParts& attention, const LiveSet& queries);

 private:
  Value UpToLastOf(const LiveSet& queries, const Shape& shape);

  // By an earlier result: positions that include it, and all before it.
  std::map<int, Value> prefixes_;
};

}  // namespace pipeshard
