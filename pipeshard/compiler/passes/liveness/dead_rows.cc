#include "pipeshard/compiler/passes/liveness/dead_rows.h"

#include <map>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/liveness/live_sets.h"
#include "pipeshard/plan/kernels/routed_shape.h"

namespace pipeshard {
namespace {

// By node and operand, masks of `forward`. A product's rows count as its operand 0.
using NodeMasks = std::map<const Node*, std::map<int, Value>>;

constexpr int kChoicesOperand = 2;  // Of a routed product.

// By a value that names experts, its live tokens. All products that share it must go on doing so,
// or rows would travel between them.
std::map<int, LiveSet> LiveChoices(const Module& module, const std::vector<LiveSet>& sets) {
  std::map<int, LiveSet> choices;
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (node.As<Routing>() == nullptr) continue;
    const OpTypes types = module.TypesOf(node);
    const LiveSet& live = sets[node.results[0]];
    choices[node.operands[kChoicesOperand]].Add(
        live.is_empty() ? LiveSet::All()
                        : live.InOperand(node.op->Factors(types), types, 0, kChoicesOperand));
  }
  std::erase_if(choices, [](const auto& entry) { return entry.second.is_all(); });
  return choices;
}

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
  const std::map<int, LiveSet> choices = LiveChoices(forward, sets);
  std::vector<bool> is_inexact(sets.size());
  for (const NodeId id : forward.node_ids()) {
    const Node& node = forward.node(id);
    if (node.results[0] >= std::ssize(sets)) break;  // The masks follow.
    const auto mask_of = [&](int value) {
      return sets[value].Mask(forward.value(value).type.shape);
    };
    if (CanSkipRows(forward, node, sets[node.results[0]]))
      masks[&node][0] = Reshape(mask_of(node.results[0]), {-1});
    if (node.As<Routing>() != nullptr && choices.contains(node.operands[kChoicesOperand])) {
      const int chosen = node.operands[kChoicesOperand];
      masks[&node][kChoicesOperand] = choices.at(chosen).Mask(forward.value(chosen).type.shape);
    }
    const bool skips = masks.contains(&node);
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

Value WithMasks(Rewriter& rewriter, const Node& node, const std::map<int, Value>& masks,
                const TensorType& result) {
  std::vector<Value> operands = rewriter.Operands(node);
  const bool is_routed = node.As<Routing>() != nullptr;
  for (const auto& [operand, mask] : masks) {
    const Value live = rewriter.MapAhead(Module::IdOf(mask));
    if (const auto* product = node.As<Product>())
      return ProductOfLiveRows(*product, operands[0], operands[1], live);
    operands[operand] =
        Select(live, operands[operand], ScalarLike(operands[operand], is_routed ? kNoExpert : 1));
  }
  if (!is_routed) return Pointwise(node.As<PointwiseFunction>()->function, operands, result.dtype);
  const Value matrices =
      node.As<Routing>()->is_transposed ? SwapAxes(operands[1], 1, 2) : operands[1];
  return RoutedProduct(operands[0], matrices, operands[kChoicesOperand],
                       /*sums_slots=*/result.shape[1] == 1);
}

}  // namespace

Module SkipDeadRows(Module forward, int64_t batch) {
  const NodeId last = forward.last_node();
  forward.set_origin({.name = "live rows"});
  const NodeMasks masks = AddMasks(forward, FindLiveSets(forward, batch));
  if (masks.empty()) return forward.last_node() == last ? forward : Prune(forward);
  forward.tables().skips_rows = true;
  return Prune(Rewriter::Run(forward, [&](Rewriter& rewriter, const Node& node) {
    const auto own = masks.find(&node);
    if (own == masks.end()) return std::vector<Value>();
    return std::vector{WithMasks(rewriter, node, own->second, forward.value(node.results[0]).type)};
  }));
}

}  // namespace pipeshard
