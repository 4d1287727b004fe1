#pragma once

#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

struct WeightGradient {
  Value weight;
  Value gradient;
  bool decays = true;
};

struct UpdateValues {
  Value norm;     // Of all gradients, before clipping.
  Value applied;  // A bool. If it is false, all state keeps its value.
};

// Adds the norm, clipping, the optimizer's state and every update. A step is skipped if the norm is
// not finite, or if `label_count` is valid and 0.
UpdateValues AddUpdate(const Training& training, const std::vector<WeightGradient>& gradients,
                       Value label_count);

// Refuses constants that are out of range.
absl::Status CheckOptimizer(const Optimizer& optimizer);

// As on the command line.
const char* NameOf(const Optimizer& optimizer);

}  // namespace pipeshard
