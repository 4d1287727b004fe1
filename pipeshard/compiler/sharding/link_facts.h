// What each link of a chain costs, whatever the mesh: the work of its backward ops, the weights
// that it reads, and the activations that they keep alive.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "pipeshard/compiler/passes/chain.h"
#include "pipeshard/plan/cost/kernel_cost.h"

namespace pipeshard {

// A CPU saves a smaller value in any case, since it would not repay a further kernel.
inline constexpr int64_t kLeastRemadeBytes = int64_t{64} << 10;

// A link's ops in one pass, for the whole batch on one device.
struct PassOps {
  std::vector<proto::Kernel> kernels;  // Of all but the pointwise ones.
  KernelWork pointwise;                // What those add to the programs that they are fused into.
  double launches = 0;
};

struct LinkFacts {
  std::array<const PassOps*, 3> passes() const { return {&forward, &backward, &weight_gradient}; }

  // Links with equal keys cost the same.
  std::string key;
  PassOps forward;
  PassOps backward;  // Without the next.
  PassOps weight_gradient;
  // By operand, and then by result.
  std::vector<bool> has_gradient;
  std::vector<bool> is_saved;        // For the backward pass. Each saved value counts at one link,
  std::vector<bool> is_saved_again;  // and at these too if they have it in another layout.
  std::vector<bool> is_remade;       // Of the saved ones: a cheap op makes it from others of them.
};

std::vector<LinkFacts> FactsOf(const Module& module, const Chain& chain);

// A trained weight that several links read.
struct TiedWeight {
  struct Use {
    int link = 0;
    int operand = 0;  // The weight, or something that is made of it.
  };
  double gradient_bytes = 0;
  std::vector<Use> uses;
};

std::vector<TiedWeight> TiedWeightsOf(const Module& module, const Chain& chain);

// Whether all that it does is to make terms of sums, so that it can run at any later time.
ByNode<bool> WeightGradientNodes(const Module& module, const Chain& chain);

}  // namespace pipeshard
