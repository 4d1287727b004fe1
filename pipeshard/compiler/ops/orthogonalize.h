// Muon's Newton-Schulz iteration, with the roundings to bfloat16 of torch.optim.Muon. They belong
// to its meaning, since the iteration enlarges them in directions that a gradient lacks.
#pragma once

#include <array>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

struct Orthogonalizing {
  int64_t rows = 0;  // Of a matrix. The operand is any number of them, one below the other.
  std::array<double, 3> coefficients = {};
  int steps = 0;
  double epsilon = 0;
};

Value Orthogonalize(Value matrices, const Orthogonalizing& how);

}  // namespace pipeshard
