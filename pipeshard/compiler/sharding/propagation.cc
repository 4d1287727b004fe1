#include "pipeshard/compiler/sharding/propagation.h"

#include <algorithm>

namespace pipeshard {
namespace {

using Part = FactorRule::Part;

// A split that one of a node's tensors should have.
struct Hint {
  const FactorRule::Dims& dims;
  std::optional<DimFactor> place;
};

std::optional<DimFactor> SplitOf(const std::optional<MeshLayout>& layout, int axis) {
  const DimFactor* factor = layout ? FactorOf((*layout)[axis]) : nullptr;
  return factor == nullptr ? std::nullopt : std::optional(*factor);
}

// A gradient has the layout of the value that it belongs to. The surest hints come first.
void AddForwardHints(const Module& module, const Node& node, const FactorRule& rule,
                     const Part& part, std::vector<Hint>& hints) {
  const Node& forward = module.node(node.origin.forward_node);
  const FactorRule theirs = forward.op->Factors(module.TypesOf(forward));
  const auto shape_of = [&](int value) -> const Shape& { return module.value(value).type.shape; };
  const int wanted = node.origin.operand;
  if (wanted >= 0 && shape_of(node.results[0]) == shape_of(forward.operands[wanted])) {
    hints.push_back({rule.results[0], theirs.PlaceOf(theirs.operands[wanted], part)});
  }
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const int value = node.operands[i];
    for (int k = 0; k < std::ssize(forward.operands); ++k) {
      if (value == forward.operands[k] && k != wanted)
        hints.push_back({rule.operands[i], theirs.PlaceOf(theirs.operands[k], part)});
    }
    const bool is_gradient = module.producer(value).origin.role == Role::kBackward &&
                             shape_of(value) == shape_of(forward.results[0]);
    if (is_gradient) hints.push_back({rule.operands[i], theirs.PlaceOf(theirs.results[0], part)});
  }
}

bool PassesSums(const Node& node, const std::vector<std::optional<MeshLayout>>& present, int axis) {
  const auto* pointwise = node.As<PointwiseFunction>();
  const bool is_linear =
      node.op->IsView() || (pointwise != nullptr && pointwise->function == proto::FN_ADD);
  return is_linear && std::ranges::all_of(present, [&](const std::optional<MeshLayout>& layout) {
           return layout && (*layout)[axis] == AxisLayout(Partial{});
         });
}

}  // namespace

Strategy StrategyFor(const FactorRule& rule, const FactorRule::Dims& tensor,
                     const MeshLayout& layout) {
  Strategy strategy;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (const DimFactor* factor = FactorOf(layout[axis]))
      strategy[axis].part = rule.PartAt(tensor, *factor);
  }
  return strategy;
}

Strategy BackwardStrategy(const Module& module, const Node& node, const FactorRule& rule,
                          const Strategy* forward,
                          const std::vector<std::optional<MeshLayout>>& present) {
  Strategy strategy;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    strategy[axis].passes_sums = PassesSums(node, present, axis);
    if (strategy[axis].passes_sums || (forward != nullptr && !(*forward)[axis].part)) continue;
    std::vector<Hint> hints;
    if (forward != nullptr) AddForwardHints(module, node, rule, *(*forward)[axis].part, hints);
    for (size_t i = 0; i < present.size(); ++i)
      hints.push_back({rule.operands[i], SplitOf(present[i], axis)});
    for (const Hint& hint : hints) {
      strategy[axis].part = hint.place ? rule.PartAt(hint.dims, *hint.place) : std::nullopt;
      if (strategy[axis].part && Suits(module, node, rule, strategy)) break;
      strategy[axis].part.reset();
    }
  }
  return strategy;
}

}  // namespace pipeshard
