// Strategies for the nodes that the search does not choose for. Any strategy gives the right
// result, since operands are resharded to suit it; these are the ones that the search has priced.
#pragma once

#include <optional>
#include <vector>

#include "pipeshard/compiler/sharding/mesh_layout.h"

namespace pipeshard {

// Gives a result as much of `layout` as the op can by itself.
Strategy StrategyFor(const FactorRule& rule, const FactorRule::Dims& tensor,
                     const MeshLayout& layout);

// A backward node splits the same factors as its forward node, whose strategy is `forward` if it
// has one. `present` has the layout of each operand that already exists.
Strategy BackwardStrategy(const Module& module, const Node& node, const FactorRule& rule,
                          const Strategy* forward,
                          const std::vector<std::optional<MeshLayout>>& present);

}  // namespace pipeshard
