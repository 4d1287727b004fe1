#include "pipeshard/compiler/ops/custom_gradient.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/check.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// The nodes of a backward function, apart from any module. Its values are numbered: the gradients
// of the op's results, the op's later operands, and then the results of the steps.
struct BackwardFunction {
  struct Step {
    std::shared_ptr<const Op> op;
    std::vector<int> operands;
    std::vector<TensorType> results;
  };

  std::vector<Step> steps;
  std::vector<int> gradients;  // Of the inputs, which are the first of the later operands.
};

class CustomGradientOp : public OpWith<CustomGradient> {
 public:
  // No two with different numbers are the same op.
  CustomGradientOp(int number, BackwardFunction backward)
      : OpWith({}), number_(number), backward_(std::move(backward)) {}

  std::string ToString() const override { return absl::StrCat("custom_gradient ", number_); }

  // No factor is shared, so no broadcast moves past it.
  FactorRule Factors(const OpTypes& /*types*/) const override { return {}; }

  bool DifferentiatesAllResults() const override { return true; }

  Value Gradient(const GradientRequest& request, int operand) const override {
    const size_t count = request.results.size();
    const int input = operand - static_cast<int>(count);
    if (input < 0 || input >= std::ssize(backward_.gradients)) return {};
    std::vector<Value> values = request.gradients;
    for (size_t i = 0; i < count; ++i) {
      const Value result = request.results[i];
      if (!values[i].valid()) values[i] = Zeros(Module::Of(result), result.type());
    }
    for (size_t i = count; i < request.operands.size(); ++i) values.push_back(request.operands[i]);
    for (const BackwardFunction::Step& step : backward_.steps) {
      std::vector<Value> operands;
      operands.reserve(step.operands.size());
      for (const int index : step.operands) operands.push_back(values[index]);
      if (!Usable(operands)) return {};
      std::ranges::copy(Emit(step.op, operands, step.results), std::back_inserter(values));
    }
    return values[backward_.gradients[input]];
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    for (size_t i = 0; i < results.size(); ++i) results[i] = *operands[i];
    return absl::OkStatus();
  }

  void Lower(Emitter& /*emitter*/) const override {
    CheckFailed("a module without custom gradients", __FILE__, __LINE__);
  }

 private:
  int number_;
  BackwardFunction backward_;
};

// It goes past Emit, which would fold a constant and so lose the gradient.
std::vector<Value> AppendCustomGradient(BackwardFunction backward,
                                        const std::vector<Value>& results,
                                        const std::vector<int>& later_operands) {
  Module& module = Module::Of(results[0]);
  std::vector<int> operands;
  std::vector<TensorType> types;
  for (const Value result : results) {
    operands.push_back(Module::IdOf(Detach(result)));
    types.push_back(result.type());
  }
  operands.insert(operands.end(), later_operands.begin(), later_operands.end());
  const auto op = std::make_shared<CustomGradientOp>(module.node_count(), std::move(backward));
  return module.Handles(module.Append(op, operands, types).results);
}

// The nodes that follow from the coming gradients, in order.
std::vector<const Node*> NodesAfter(const std::vector<Value>& coming, std::set<int>& reached) {
  const Module& module = Module::Of(coming[0]);
  for (const Value gradient : coming) reached.insert(Module::IdOf(gradient));
  std::vector<const Node*> nodes;
  for (NodeId id = module.value(*reached.begin()).node; id <= module.last_node(); ++id) {
    const Node& node = module.node(id);
    if (std::ranges::none_of(node.operands, [&](int value) { return reached.contains(value); })) {
      continue;
    }
    reached.insert(node.results.begin(), node.results.end());
    nodes.push_back(&node);
  }
  return nodes;
}

}  // namespace

Value ComingGradient(Value result) {
  return result.valid() ? AppendCustomGradient({}, {result}, {})[0] : Value();
}

std::vector<Value> WithGradients(const std::vector<Value>& results,
                                 const std::vector<Value>& coming, const std::vector<Value>& inputs,
                                 const std::vector<Value>& gradients) {
  if (!Usable(results) || !Usable(coming)) return std::vector<Value>(results.size());
  Module& module = Module::Of(results[0]);
  std::vector<int> later_operands;
  std::vector<int> ends;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].valid()) continue;
    later_operands.push_back(Module::IdOf(inputs[i]));
    ends.push_back(Module::IdOf(SumTo(gradients[i], inputs[i].shape())));
  }
  if (!module.status().ok()) return std::vector<Value>(results.size());
  std::set<int> reached;
  const std::vector<const Node*> nodes = NodesAfter(coming, reached);

  std::map<int, int> numbers;  // In the backward function, by the module's value.
  for (const Value gradient : coming) numbers.emplace(Module::IdOf(gradient), numbers.size());
  const auto save = [&](int value) {
    if (reached.contains(value) || numbers.contains(value)) return;
    numbers[value] = static_cast<int>(coming.size() + later_operands.size());
    later_operands.push_back(Module::IdOf(Detach(module.Handle(value))));
  };
  std::ranges::for_each(ends, save);
  for (const Node* node : nodes) std::ranges::for_each(node->operands, save);

  BackwardFunction backward;
  int next = static_cast<int>(coming.size() + later_operands.size());
  for (const Node* node : nodes) {
    BackwardFunction::Step& step = backward.steps.emplace_back();
    step = {node->op, {}, module.TypesOf(*node).results};
    for (const int operand : node->operands) step.operands.push_back(numbers.at(operand));
    for (const int result : node->results) numbers[result] = next++;
  }
  for (const int end : ends) backward.gradients.push_back(numbers.at(end));
  return AppendCustomGradient(std::move(backward), results, later_operands);
}

}  // namespace pipeshard
