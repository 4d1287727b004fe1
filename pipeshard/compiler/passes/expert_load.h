#pragma once

#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Counts the slots that each expert of each mixture gets, as outputs with kLoadFetchPrefix. A
// mixture that runs several times has their sum.
absl::StatusOr<std::vector<OutputEntry>> CountExpertLoad(Module& module);

}  // namespace pipeshard
