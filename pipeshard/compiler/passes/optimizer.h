#pragma once

#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// The names of the state that carries a step from one batch to the next. The second follows a
// weight's name.
inline constexpr const char* kCountSoFar = "@count_so_far";

struct WeightGradient {
  Value weight;
  Value gradient;
  bool decays = true;
  int group = 0;
  bool is_hidden_matrix = false;  // As for Muon::others.
};

struct UpdateValues {
  Value norm;     // Of all gradients, before clipping.
  Value applied;  // A bool. If it is false, all state keeps its value.
};

// Adds the norm, clipping, the optimizer's state and every update. A step is skipped if the norm is
// not finite, or if `label_count` is valid and 0. If it `accumulates`, the gradients join the
// means over a step's batches, and the update reads only those.
UpdateValues AddUpdate(const Training& training, const std::vector<WeightGradient>& gradients,
                       Value label_count, bool accumulates);

// By group.
std::vector<Optimizer> OptimizersOf(const Training& training);

// Refuses constants that are out of range.
absl::Status CheckOptimizer(const Optimizer& optimizer);

// As on the command line.
const char* NameOf(const Optimizer& optimizer);

}  // namespace pipeshard
