#include "pipeshard/compiler/passes/liveness/dead_rows.h"

#include <map>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/liveness/live_sets.h"

namespace pipeshard {
namespace {

// By node and operand, masks of `forward`. A product's rows count as its operand 0.
using NodeMasks = std::map<const Node*, std::map<int, Value>>;

bool CanSkipRows(const Module& module, const Node& node, const LiveSet& live) {
  const auto* product = node.As<Product>();
  const Shape& shape = module.value(node.results[0]).type.shape;
  return product != nullptr && !product->transpose_a && shape.size() == 2 && !live.is_all() &&
         !live.is_empty() && !live.VariesAlong(shape, 1);
}

// A skipped row is still finite, and must stay so, since its zero gradient is multiplied by it.
// So functions such as a division get ones there.
NodeMasks AddMasks(Module& forward, const std::vector<LiveSet>& sets) {
  NodeMasks masks;
  std::vector<bool> is_inexact(sets.size());
  for (const NodeId id : forward.node_ids()) {
    const Node& node = forward.node(id);
    if (node.results[0] >= std::ssize(sets)) break;  // The masks follow.
    const auto mask_of = [&](int value) {
      return sets[value].Mask(forward.value(value).type.shape);
    };
    const bool skips = CanSkipRows(forward, node, sets[node.results[0]]);
    if (skips) masks[&node][0] = Reshape(mask_of(node.results[0]), {-1});
    bool reads_inexact = false;
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (!is_inexact[node.operands[i]]) continue;
      reads_inexact = true;
      if (CanLeaveFiniteNumbers(node, i)) masks[&node][i] = mask_of(node.operands[i]);
    }
    for (const int result : node.results) {
      is_inexact[result] =
          (skips || reads_inexact) && !sets[result].is_all() && !sets[result].is_empty();
    }
  }
  return masks;
}

}  // namespace

Module SkipDeadRows(Module forward, int64_t batch) {
  const NodeId last = forward.last_node();
  forward.set_origin({.name = "live rows"});
  const NodeMasks masks = AddMasks(forward, FindLiveSets(forward, batch));
  if (masks.empty()) return forward.last_node() == last ? forward : Prune(forward);
  return Prune(Rewriter::Run(forward, [&](Rewriter& rewriter, const Node& node) {
    const auto own = masks.find(&node);
    if (own == masks.end()) return std::vector<Value>();
    std::vector<Value> operands = rewriter.Operands(node);
    for (const auto& [operand, mask] : own->second) {
      const Value live = rewriter.MapAhead(Module::IdOf(mask));
      if (const auto* product = node.As<Product>())
        return std::vector{ProductOfLiveRows(*product, operands[0], operands[1], live)};
      operands[operand] = Select(live, operands[operand], ScalarLike(operands[operand], 1));
    }
    return std::vector{Pointwise(node.As<PointwiseFunction>()->function, operands,
                                 forward.value(node.results[0]).type.dtype)};
  }));
}

}  // namespace pipeshard
