#include "pipeshard/compiler/passes/scaled_products.h"

#include <cmath>
#include <map>
#include <optional>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

struct Scaling {
  proto::Function function;
  double constant;
  int operand;  // The other one.
};

std::optional<Scaling> ScalingOf(Module& module, const Node& node) {
  const auto* pointwise = node.As<PointwiseFunction>();
  if (pointwise == nullptr) return std::nullopt;
  const proto::Function function = pointwise->function;
  const int sides = function == proto::FN_MUL ? 2 : (function == proto::FN_DIV ? 1 : 0);
  for (int side = 0; side < sides; ++side) {
    const std::optional<double> constant = ScalarOf(module.Handle(node.operands[1 - side]));
    if (constant && std::isnormal(*constant) &&
        module.value(node.operands[side]).type == module.value(node.results[0]).type) {
      return Scaling{function, *constant, node.operands[side]};
    }
  }
  return std::nullopt;
}

// The product of a thin first factor that makes the value, and serves nothing else; or null.
const Node* ThinProductOf(const Module& module, const std::vector<int>& uses, int value) {
  while (uses[value] == 1 && module.producer(value).As<Reshaping>() != nullptr)
    value = module.producer(value).operands[0];
  const Node& node = module.producer(value);
  const auto* product = node.As<Product>();
  if (uses[value] != 1 || product == nullptr || product->transpose_a) return nullptr;
  const Shape& first = module.value(node.operands[0]).type.shape;
  return first.size() == 2 && 2 * first[1] <= module.value(value).type.shape[1] ? &node : nullptr;
}

}  // namespace

Module ScaleThinFactors(Module forward) {
  const std::vector<int> uses = forward.CountUses();
  std::map<const Node*, Scaling> moved;  // By the product, and by the node that scaled it.
  for (const NodeId id : forward.node_ids()) {
    const std::optional<Scaling> scaling = ScalingOf(forward, forward.node(id));
    const Node* product = scaling ? ThinProductOf(forward, uses, scaling->operand) : nullptr;
    if (product != nullptr) moved.insert({{product, *scaling}, {&forward.node(id), *scaling}});
  }
  if (moved.empty()) return forward;
  return Rewriter::Run(forward, [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    const auto own = moved.find(&node);
    if (own == moved.end()) return {};
    const auto& [function, constant, operand] = own->second;
    const auto* product = node.As<Product>();
    if (product == nullptr) return {rewriter.Map(operand)};
    const Value a = rewriter.Map(node.operands[0]);
    const Value b = rewriter.Map(node.operands[1]);
    const Value scale = Scalar(rewriter.target(), a.dtype(), constant);
    return {MatMul(Pointwise(function, {a, scale}, a.dtype()),
                   product->transpose_b ? SwapAxes(b, 0, 1) : b)};
  });
}

}  // namespace pipeshard
