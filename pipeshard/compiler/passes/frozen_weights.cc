#include "pipeshard/compiler/passes/frozen_weights.h"

#include <set>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/quantize.h"

namespace pipeshard {
namespace {

// By their values in the step.
std::set<int> NarrowWeights(const Module& step, const proto::Plan* first) {
  std::set<std::string> placed;
  for (const proto::State& state :
       (first != nullptr ? *first : proto::Plan::default_instance()).state()) {
    if (state.type() == proto::BFLOAT16) placed.insert(state.name());
  }
  std::set<int> weights;
  for (const StateEntry& entry : step.tables().state) {
    const proto::State& state = entry.description;
    const bool may_be_narrow = state.kind() == proto::State::FIXED_WEIGHT && entry.updated < 0 &&
                               state.is_given() && state.shape_size() > 1 &&
                               state.stored_type() == CodeOf(DType::kBFloat16);
    if (may_be_narrow && (first == nullptr || placed.contains(state.name())))
      weights.insert(entry.value);
  }
  return weights;
}

class WeightNarrower {
 public:
  WeightNarrower(const Module& step, std::set<int> weights)
      : step_(step), narrowed_(std::move(weights)) {}

  std::vector<Value> Replace(Rewriter& rewriter, const Node& node) {
    Module& target = rewriter.target();
    std::vector<int> operands;
    for (int operand : node.operands) {
      const Value mapped = rewriter.Map(operand);
      operands.push_back(Module::IdOf(
          narrowed_.contains(operand) && !ReadsAnyType(node) ? Widened(mapped) : mapped));
    }
    const int result = node.results[0];
    std::vector<TensorType> types = step_.TypesOf(node).results;
    const bool reads_weight = !operands.empty() && narrowed_.contains(node.operands[0]);
    const bool is_wide = types[0].dtype == DType::kFloat32;
    const auto* pointwise = node.As<PointwiseFunction>();
    if (reads_weight && pointwise != nullptr && pointwise->function == proto::FN_CAST &&
        types[0].dtype == DType::kBFloat16) {
      return {target.Handle(operands[0])};
    }
    if (reads_weight && is_wide && node.op->IsView()) narrowed_.insert(result);
    const bool looks_up = reads_weight && is_wide && node.As<Gathering>() != nullptr;
    if (looks_up || narrowed_.contains(result)) types[0].dtype = DType::kBFloat16;
    const Node& copy = target.Append(node.op, std::move(operands), types);
    for (size_t i = 0; i < types.size(); ++i)
      target.SetLayout(copy.results[i], step_.value(node.results[i]).layout);
    return looks_up ? std::vector{Widened(target.Handle(copy.results[0]))}
                    : target.Handles(copy.results);
  }

 private:
  static bool ReadsAnyType(const Node& node) {
    return node.op->IsView() || node.As<PointwiseFunction>() != nullptr || IsQuantizing(node) ||
           node.As<Product>() != nullptr || node.As<Routing>() != nullptr ||
           node.As<Gathering>() != nullptr;
  }

  static Value Widened(Value x) {
    Module& module = Module::Of(x);
    const Node& cast = module.Append(PointwiseOpOf(proto::FN_CAST), {Module::IdOf(x)},
                                     {{DType::kFloat32, x.shape()}});
    module.SetLayout(cast.results[0], module.value(Module::IdOf(x)).layout);
    return module.Handle(cast.results[0]);
  }

  const Module& step_;
  std::set<int> narrowed_;  // The weights and their views.
};

}  // namespace

Module KeepFrozenWeightsNarrow(Module step, const proto::Plan* first) {
  const std::set<int> weights = NarrowWeights(step, first);
  if (weights.empty()) return step;
  for (StateEntry& entry : step.tables().state) {
    if (weights.contains(entry.value)) entry.description.set_type(proto::BFLOAT16);
  }
  WeightNarrower narrower(step, weights);
  return Rewriter::Run(
      step, [&](Rewriter& rewriter, const Node& node) { return narrower.Replace(rewriter, node); });
}

}  // namespace pipeshard
