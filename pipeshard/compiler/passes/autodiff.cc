#include "pipeshard/compiler/passes/autodiff.h"

#include <algorithm>
#include <map>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/custom_gradient.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// Adds the parts of a concatenation that are not zeros, by where they begin.
void AddSegments(Value concatenation, int axis, std::multimap<int64_t, Value>& segments) {
  Module& module = Module::Of(concatenation);
  int64_t begin = 0;
  for (Value part : module.Handles(module.producer(Module::IdOf(concatenation)).operands)) {
    if (ScalarOf(part) != 0) segments.emplace(begin, part);
    begin += part.dim(axis);
  }
}

// The gradients of a value's slices are padded with zeros. Where they do not overlap, their sum is
// one concatenation.
Value JoinSlices(Value a, Value b) {
  const auto* first = Match<Concatenation>(a);
  const auto* second = Match<Concatenation>(b);
  if (first == nullptr || second == nullptr || first->axis != second->axis) return {};
  const int axis = first->axis;
  std::multimap<int64_t, Value> segments;
  AddSegments(a, axis, segments);
  AddSegments(b, axis, segments);
  std::vector<Value> parts;
  int64_t end = 0;
  const auto fill_to = [&](int64_t position) {
    TensorType gap = a.type();
    gap.shape[axis] = position - end;
    parts.push_back(Zeros(Module::Of(a), gap));
  };
  for (const auto& [begin, part] : segments) {
    if (begin < end) return {};
    fill_to(begin);
    parts.push_back(part);
    end = begin + part.dim(axis);
  }
  fill_to(a.dim(axis));
  return Concat(parts, axis);
}

class Differentiator {
 public:
  Differentiator(Module& module, const std::vector<Value>& variables)
      : module_(module),
        from_data_(DependsOnData(module)),
        wanted_(module.value_count()),
        is_reached_(module.value_count()),
        gradients_(module.value_count()) {
    for (Value variable : variables) wanted_[Module::IdOf(variable)] = true;
    for (const NodeId id : module.node_ids()) {
      const Node& node = module.node(id);
      if (node.As<Detaching>() != nullptr ||
          std::ranges::none_of(node.operands, [&](int value) { return wanted_[value]; })) {
        continue;
      }
      for (int result : node.results) {
        wanted_[result] = module.value(result).type.dtype == DType::kFloat32;
      }
    }
  }

  void Run(Value loss) {
    const NodeId last = module_.value(Module::IdOf(loss)).node;
    Follow(last);
    is_reached_[Module::IdOf(loss)] = true;
    gradients_[Module::IdOf(loss)] = Broadcast(ScalarLike(loss, 1), loss.shape());
    for (NodeId id = last; id.valid(); --id) Visit(id);
  }

  Value GradientOf(Value variable) {
    const int id = Module::IdOf(variable);
    if (gradients_[id].valid() || !is_reached_[id]) return gradients_[id];
    Follow(module_.value(id).node);
    return Zeros(module_, variable.type());
  }

 private:
  void Follow(NodeId node, int operand = -1) {
    module_.set_origin({module_.node(node).origin.name, Role::kBackward, node, operand});
  }

  void Visit(NodeId id) {
    const Node& node = module_.node(id);
    if (node.As<Detaching>() != nullptr) return;
    const bool is_reached =
        std::ranges::any_of(node.results, [&](int value) -> bool { return is_reached_[value]; });
    for (int operand : node.operands) {
      if (wanted_[operand] && is_reached) is_reached_[operand] = true;
    }
    GradientRequest request = {module_.Handles(node.operands), module_.Handles(node.results),
                               gradients_[node.results[0]]};
    const auto has_gradient = [&](int result) { return gradients_[result].valid(); };
    if (std::ranges::none_of(node.results, has_gradient)) return;
    if (node.op->DifferentiatesAllResults()) {
      for (int result : node.results) request.gradients.push_back(gradients_[result]);
    } else if (std::any_of(node.results.begin() + 1, node.results.end(), has_gradient)) {
      RefuseSecondDerivative(*node.op, request);
      return;
    }
    for (int operand : node.operands) request.wanted.push_back(wanted_[operand]);
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (!request.wanted[i]) continue;
      Follow(id, i);
      Contribute(node.operands[i], node.op->Gradient(request, i));
    }
  }

  void Contribute(int value, Value part) {
    if (!part.valid()) return;
    Value& sum = gradients_[value];
    if (!sum.valid()) {
      sum = part;
      return;
    }
    // A sum for a weight belongs to no single use of it.
    if (!from_data_[value]) Follow(module_.value(value).node);
    const Value joined = from_data_[value] ? JoinSlices(sum, part) : Value();
    sum = joined.valid() ? joined : sum + part;
  }

  Module& module_;
  std::vector<bool> from_data_;
  std::vector<bool> wanted_;
  std::vector<bool> is_reached_;  // By a gradient, be it one of zeros, which is never computed.
  std::vector<Value> gradients_;
};

}  // namespace

std::vector<Value> Differentiate(Value loss, const std::vector<Value>& variables) {
  Differentiator differentiator(Module::Of(loss), variables);
  differentiator.Run(loss);
  std::vector<Value> gradients;
  gradients.reserve(variables.size());
  for (Value variable : variables) gradients.push_back(differentiator.GradientOf(variable));
  return gradients;
}

Module WithoutDetaching(const Module& module) {
  return Rewriter::Run(module, [](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    const std::vector<Value> operands = rewriter.Operands(node);
    if (node.As<Detaching>() != nullptr || node.As<CustomGradient>() != nullptr) {
      return {operands.begin(), operands.begin() + std::ssize(node.results)};
    }
    // As in select(condition, detach(x), x), which stops the gradient of some elements.
    const auto* pointwise = node.As<PointwiseFunction>();
    if (pointwise != nullptr && pointwise->function == proto::FN_SELECT &&
        operands[1] == operands[2] &&
        BroadcastShapes(operands[0].shape(), operands[1].shape()) == operands[1].shape()) {
      return {operands[1]};
    }
    return {};
  });
}

}  // namespace pipeshard
