#include "pipeshard/compiler/passes/fp8.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "pipeshard/base/float8.h"
#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// The first step knows no amax, so its scales suit the sizes that such tensors usually have.
// Activations may reach 448, and weights 28. The gradient of a mean shrinks with the rows that it
// is over, and would underflow unless the scale grew with them.
constexpr double kFirstInputScale = 1;
constexpr double kFirstWeightScale = 16;
constexpr double kFirstGradientScalePerRow = 64;

// An 8-bit tensor, by its values in the new module.
struct Quantized {
  std::string name;  // Such as "w@input".
  int tensor = 0;
  int scale = 0;
  int amax = 0;  // Of one microbatch.
};

// A forward product with a weight.
struct WeightProduct {
  std::string name;
  int weight_operand = 0;
  int64_t rows = 0;
  // By value of the step: its two operands, and then its gradient.
  std::map<int, Quantized> tensors = {};
};

// As Transformer Engine does with no margin, but what is not finite never enters the history.
void AddScaleUpdate(Module& module, const Quantized& quantized, Value step_applied) {
  module.set_origin({quantized.name, Role::kOptimizer});
  const Value history = AddState(module, quantized.name + "_amax", proto::State::SCALING,
                                 {DType::kFloat32, {kAmaxHistory}});
  EntryOf(history).initial = Module::IdOf(Zeros(module, history.type()));
  const Value amax = Accumulate({module.Handle(quantized.amax)}, {});
  const Value counts =
      Select(step_applied, Less(amax, ScalarLike(amax, INFINITY)), ScalarLike(step_applied, 0));
  const Value shifted = Concat({Reshape(amax, {1}), Slice(history, 0, 0, kAmaxHistory - 1)}, 0);
  const Value new_history = Select(counts, shifted, history);
  EntryOf(history).updated = Module::IdOf(new_history);

  const bool is_e4m3 = module.value(quantized.tensor).type.dtype == DType::kFloat8E4M3;
  const Value limit = ScalarLike(amax, is_e4m3 ? Float8E4M3::kLargest : Float8E5M2::kLargest);
  const Value largest = Reshape(Reduce(new_history, proto::Reduce::MAX, {0}), {});
  const Value fitting =
      Minimum(limit / largest, ScalarLike(amax, std::numeric_limits<float>::max()));
  const Value scale = module.Handle(quantized.scale);
  const Value new_scale = Select(Less(ScalarLike(amax, 0), largest), fitting, scale);
  EntryOf(scale).updated = Module::IdOf(new_scale);
}

class Quantizer {
 public:
  explicit Quantizer(const Module& step)
      : step_(step), from_weights_(DependsOnWeights(step)), from_data_(DependsOnData(step)) {
    for (const StateEntry& state : step.tables().state) {
      const std::string& name = state.description.name();
      if (absl::EndsWith(name, "_scale") || absl::EndsWith(name, "_amax")) {
        taken_names_.insert(name.substr(0, name.rfind('@') + 1));
      }
    }
  }

  Module Run() && {
    Module module = Rewriter::Run(
        step_, [&](Rewriter& rewriter, const Node& node) { return Replace(rewriter, node); });
    std::ranges::copy(scales_, std::back_inserter(module.tables().state));
    module.set_origin({"optimizer", Role::kOptimizer});
    const Value updated = module.Handle(
        std::ranges::find(module.tables().outputs, kUpdatedFetch, &OutputEntry::name)->value);
    const Value step_applied = Less(ScalarLike(updated, 0), updated);
    for (const auto& [node, product] : products_) {
      for (const auto& [value, tensor] : product.tensors) {
        AddScaleUpdate(module, tensor, step_applied);
      }
    }
    return Prune(module);
  }

 private:
  std::vector<Value> Replace(Rewriter& rewriter, const Node& node) {
    const int result = node.results[0];
    if (node.As<Product>() == nullptr || !from_weights_[result] || !from_data_[result]) return {};
    if (node.origin.role == Role::kForward) NoteIfItHasWeight(node);
    const NodeId forward =
        node.origin.role == Role::kForward ? step_.value(result).node : node.origin.forward_node;
    const auto product = products_.find(forward);
    if (product == products_.end()) return {};

    Module& target = rewriter.target();
    const Quantized a = Quantize(rewriter, node.operands[0], step_.node(forward), product->second);
    const Quantized b = Quantize(rewriter, node.operands[1], step_.node(forward), product->second);
    // The product of two scales could overflow.
    const Value factor =
        Scalar(target, DType::kFloat32, 1) / target.Handle(a.scale) / target.Handle(b.scale);
    const Node& copy = target.Append(node.op, {a.tensor, b.tensor, Module::IdOf(factor)},
                                     {step_.value(result).type});
    target.SetLayout(copy.results[0], step_.value(result).layout);
    return target.Handles(copy.results);
  }

  // Of all that is the same for each microbatch, only the casts of weights are bfloat16.
  bool IsCastWeight(int value) const {
    return !IsPerMicrobatch(step_, value) && step_.value(value).type.dtype == DType::kBFloat16;
  }

  void NoteIfItHasWeight(const Node& node) {
    const int weight = IsCastWeight(node.operands[1]) ? 1 : 0;
    if (!IsCastWeight(node.operands[weight])) return;
    Shape rows = step_.value(node.results[0]).type.shape;
    rows.rbegin()[1 - weight] = 1;
    products_[step_.value(node.results[0]).node] = {NewName(node.operands[weight]), weight,
                                                    std::max<int64_t>(NumElements(rows), 1)};
  }

  // The name of the first weight that the value follows from, with a number if that is taken.
  std::string NewName(int value) {
    while (!IsWeight(step_, step_.producer(value))) {
      value = *std::ranges::find_if(step_.producer(value).operands,
                                    [&](int operand) { return from_weights_[operand]; });
    }
    const std::string& weight =
        step_.tables().state[step_.producer(value).As<StateSource>()->index].description.name();
    std::string name = weight + "@";
    for (int use = 2; !taken_names_.insert(name).second; ++use) {
      name = absl::StrCat(weight, "#", use, "@");
    }
    return name;
  }

  const Quantized& Quantize(Rewriter& rewriter, int value, const Node& forward,
                            WeightProduct& product) {
    if (const auto known = product.tensors.find(value); known != product.tensors.end()) {
      return known->second;
    }
    Module& target = rewriter.target();
    std::string name = product.name;
    DType dtype = DType::kFloat8E4M3;
    double first_scale = kFirstInputScale;
    Value source = rewriter.Map(value);
    if (value == forward.operands[product.weight_operand]) {
      name += "weight";
      first_scale = kFirstWeightScale;
      source = BeforeCast(source);
    } else if (value == forward.operands[1 - product.weight_operand]) {
      name += "input";
    } else {
      // Simplification may have given the two gradients different forms of the output's gradient.
      absl::StrAppend(&name, "gradient",
                      product.tensors.size() > 2 ? absl::StrCat(product.tensors.size() - 1) : "");
      dtype = DType::kFloat8E5M2;
      first_scale = kFirstGradientScalePerRow * static_cast<double>(product.rows);
    }
    const int scale = AddScale(target, name + "_scale", first_scale);
    const Origin origin = target.origin();
    target.set_origin({origin.name, origin.role, origin.forward_node});  // It serves each operand.
    const Node& node = target.Append(QuantizeOp(), {Module::IdOf(source), scale},
                                     {{dtype, source.shape()}, {DType::kFloat32, {}}});
    target.set_origin(origin);
    if (IsPerMicrobatch(step_, value)) {
      target.SetLayout(node.results[0], step_.value(value).layout);
      target.SetLayout(node.results[1], Layout({Partial{Partial::Kind::kMax}}));
    }
    return product.tensors[value] = {name, node.results[0], scale, node.results[1]};
  }

  // The same views of the float32 weight, so that it is rounded only once.
  static Value BeforeCast(Value weight) {
    Module& module = Module::Of(weight);
    const Node& node = module.producer(Module::IdOf(weight));
    if (!node.op->IsView()) return OperandOf(weight);
    const int whole = Module::IdOf(BeforeCast(OperandOf(weight)));
    return module.Handle(
        module.Append(node.op, {whole}, {{DType::kFloat32, weight.shape()}}).results[0]);
  }

  // The rewriter fills its tables last. Until then, placeholders give a new entry its index.
  int AddScale(Module& target, const std::string& name, double first_value) {
    const Origin origin = target.origin();
    target.set_origin({name, Role::kOptimizer});
    target.tables().state.resize(step_.tables().state.size() + scales_.size());
    const Value scale = AddState(target, name, proto::State::SCALING, {DType::kFloat32, {}});
    EntryOf(scale).initial = Module::IdOf(ScalarLike(scale, first_value));
    scales_.push_back(EntryOf(scale));
    target.set_origin(origin);
    return Module::IdOf(scale);
  }

  const Module& step_;
  const std::vector<bool> from_weights_;
  const std::vector<bool> from_data_;
  std::set<std::string> taken_names_;
  std::map<NodeId, WeightProduct> products_;  // By forward node of the step.
  std::vector<StateEntry> scales_;
};

}  // namespace

Module QuantizeProducts(const Module& step) { return Quantizer(step).Run(); }

}  // namespace pipeshard
