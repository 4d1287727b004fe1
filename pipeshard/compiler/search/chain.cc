#include "pipeshard/compiler/search/chain.h"

#include <algorithm>

#include "pipeshard/compiler/passes/dependence.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

// Never after the link of a gradient that it reads, since gradients only travel backwards.
int BackwardLink(const Module& module, const Chain& chain, const Node& node) {
  int link = chain.size() - 1;
  const auto stay_at_or_before = [&](int other) {
    if (chain.link_of[other] != Chain::kUnanchored) link = std::min(link, chain.link_of[other]);
  };
  if (node.origin.forward_node >= 0) stay_at_or_before(node.origin.forward_node);
  for (int operand : node.operands) {
    if (module.producer(operand).origin.role != Role::kForward) {
      stay_at_or_before(module.value(operand).node);
    }
  }
  return link;
}

}  // namespace

Chain ChainOf(const Module& module) {
  const std::vector<bool> from_weights = DependsOnWeights(module);
  const std::vector<bool> from_data = DependsOnData(module);
  Chain chain = {.link_of = std::vector(module.node_count(), Chain::kUnanchored)};
  for (int id = 0; id < module.node_count(); ++id) {
    const Node& node = module.node(id);
    const int result = node.results[0];
    if (!IsPerMicrobatch(module, result) || !from_weights[result] || !from_data[result]) continue;
    if (node.origin.role == Role::kForward) {
      chain.link_of[id] = chain.size();
      chain.links.push_back(id);
    } else {
      chain.link_of[id] = BackwardLink(module, chain, node);
    }
  }
  return chain;
}

}  // namespace pipeshard
