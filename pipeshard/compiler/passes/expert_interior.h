// What lies between an expert's products. There each slot of a token has a row, which only the
// device with the slot's expert needs. So along an expert axis such rows never travel: every device
// runs the ops on what it has, and the rows of others' slots hold values that nothing uses.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

struct ExpertInterior {
  ExpertInterior() = default;
  explicit ExpertInterior(const Module& module)
      : nodes(module.node_count()), values(module.value_count()) {}

  ByNode<bool> nodes;  // Without the routed ops themselves.
  // One that an op outside reads has zeros in the rows of others' slots, and so is a partial sum.
  std::vector<bool> values;
};

// Only what is proven: an op that mixes slots, or that might turn zeros into NaN, ends it.
ExpertInterior FindExpertInterior(const Module& module,
                                  absl::FunctionRef<bool(NodeId)> is_anchored);

}  // namespace pipeshard
