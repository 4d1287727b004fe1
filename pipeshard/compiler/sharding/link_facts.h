// What each link of a chain costs, whatever the mesh: the work of its backward ops, the weights
// that it reads, and the activations that they keep alive.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/compiler/passes/chain.h"

namespace pipeshard {

// For the whole batch on one device.
struct Work {
  double flops = 0;
  double operations = 0;  // Pointwise ones.
  double bytes = 0;       // That are read or written, but for those of matrix products.
  double kernels = 0;
};

struct LinkFacts {
  // Links with equal keys cost the same.
  std::string key;
  Work forward;
  Work backward;  // Without the next.
  Work weight_gradient;
  // By operand, and then by result.
  std::vector<bool> has_gradient;
  std::vector<bool> is_saved;  // For the backward pass. Each saved value counts at one link.
};

std::vector<LinkFacts> FactsOf(const Module& module, const Chain& chain);

// By node: whether all that it does is to make terms of sums, so that it can run at any later time.
std::vector<bool> WeightGradientNodes(const Module& module, const Chain& chain);

}  // namespace pipeshard
