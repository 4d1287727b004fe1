// Follows, from a forward pass's results back to its inputs, which elements can matter.
#pragma once

#include <vector>

#include "pipeshard/compiler/passes/liveness/live_set.h"

namespace pipeshard {

// By value, for those that depend on both data and weights; the others' sets are empty. The results
// are the outputs and the updates of state. They stay the same whatever finite numbers the other
// elements hold, unless those pass through a function that CanLeaveFiniteNumbers.
//
// It adds the sets' masks to the module. They depend on no weight.
std::vector<LiveSet> FindLiveSets(Module& forward, int64_t batch);

// Whether the node's result or gradient may be infinite or NaN for a finite value of that operand.
bool CanLeaveFiniteNumbers(const Node& node, int operand);

}  // namespace pipeshard
