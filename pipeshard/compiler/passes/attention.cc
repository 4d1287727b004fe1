#include "pipeshard/compiler/passes/attention.h"

#include <functional>
#include <map>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/rebuild/mask_bounds.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// A deeper expression is stored from there on.
constexpr int kDeepestMask = 32;

bool IsSquare(Value x) { return x.rank() >= 2 && x.dim(-1) > 1 && x.dim(-2) > 1; }

// Null unless it has operands. An index depends on the shape that it is computed at.
const PointwiseFunction* FunctionOfOperands(Value x) {
  return IsFunction(x, proto::FN_INDEX) ? nullptr : Match<PointwiseFunction>(x);
}

std::vector<Value> AllOperandsOf(Value x) {
  Module& module = Module::Of(x);
  return module.Handles(module.producer(Module::IdOf(x)).operands);
}

// Masks are joined by the least and the largest of bools.
Value ApplyToMasks(proto::Function function, const std::vector<Value>& operands, DType dtype) {
  const bool joins =
      function == proto::FN_MIN || function == proto::FN_MAX || function == proto::FN_MUL;
  for (size_t i = 0; joins && dtype == DType::kBool && i < operands.size(); ++i) {
    const std::optional<double> known = ScalarOf(operands[i]);
    if (known) return (*known != 0) == (function == proto::FN_MAX) ? operands[i] : operands[1 - i];
  }
  return Pointwise(function, operands, dtype);
}

// Writes a mask of the source again in the target, with all of its views moved to its leaves.
class MaskSimplifier {
 public:
  // With an analysis, only the keys that causality shows count.
  MaskSimplifier(Rewriter& rewriter, MaskAnalysis* causal, int64_t queries, int64_t keys)
      : rewriter_(rewriter), causal_(causal), queries_(queries), keys_(keys) {}

  Value Run(Value mask) {
    Scope whole = {[](Value leaf) { return WithRank(leaf, 4); }};
    return Simplified(mask, whole, kDeepestMask);
  }

 private:
  // The values between two reshapes.
  struct Scope {
    std::function<Value(Value)> in_heads;  // For a leaf in the target.
    std::map<int, Value> known = {};
  };

  Value Simplified(Value x, Scope& scope, int depth) {
    x = WithoutBroadcast(x);
    const auto [entry, is_new] = scope.known.try_emplace(Module::IdOf(x));
    if (is_new) entry->second = WithoutBroadcast(Simplify(x, scope, depth));
    return entry->second;
  }

  Value Simplify(Value x, Scope& scope, int depth) {
    const Value own = rewriter_.Map(Module::IdOf(x));
    if (!IsSquare(x) || depth == 0) return scope.in_heads(own);
    if (const std::optional<double> number = ConstantInThePast(x)) return ScalarLike(own, *number);
    if (const auto* pointwise = FunctionOfOperands(x)) {
      std::vector<Value> operands = AllOperandsOf(x);
      for (Value& operand : operands) operand = Simplified(operand, scope, depth - 1);
      return ApplyToMasks(pointwise->function, operands, x.dtype());
    }
    const Value inner = Match<Reshaping>(x) != nullptr ? OperandOf(x) : Value();
    if (!inner.valid() || !IsSquare(inner) || inner.dim(-1) != x.dim(-1) ||
        inner.dim(-2) != x.dim(-2)) {
      return scope.in_heads(own);
    }
    Scope before = {[&](Value leaf) {
      return scope.in_heads(
          WithLeading(leaf, Dims(inner, 0, inner.rank() - 2), Dims(x, 0, x.rank() - 2)));
    }};
    return Simplified(inner, before, depth - 1);
  }

  // Only comparisons and stored masks are looked at. What is made of them then simplifies by
  // itself.
  std::optional<double> ConstantInThePast(Value x) {
    const bool compares = x.dtype() == DType::kBool && FunctionOfOperands(x) != nullptr &&
                          OperandOf(x).dtype() != DType::kBool;
    const bool is_stored = FunctionOfOperands(x) == nullptr && Match<Reshaping>(x) == nullptr;
    if (causal_ == nullptr || !(compares || is_stored)) return std::nullopt;
    const Bounds past = causal_->Of(x, queries_, keys_).past;
    return past.IsExactly(past.low) ? std::optional(past.low) : std::nullopt;
  }

  Rewriter& rewriter_;
  MaskAnalysis* causal_;
  int64_t queries_;
  int64_t keys_;
};

bool IsStepOfMask(Value x) {
  return ScalarOf(x) || (IsSquare(x) && FunctionOfOperands(x) != nullptr);
}

// Replaces the bias by the program that makes it.
void FoldMask(AttentionParts& parts) {
  Module& module = Module::Of(parts.bias);
  std::map<int, int> numbers;  // By value, so that operands come first.
  for (std::vector open = {std::exchange(parts.bias, {})}; !open.empty();) {
    const Value x = WithoutBroadcast(open.back());
    open.pop_back();
    if (!numbers.emplace(Module::IdOf(x), parts.mask_inputs.size()).second) continue;
    if (IsStepOfMask(x)) {
      std::ranges::copy(AllOperandsOf(x), std::back_inserter(open));
    } else {
      parts.mask_inputs.push_back(x);
    }
  }
  proto::Elementwise& program = parts.attending.mask.emplace();
  for (auto& [id, number] : numbers) {
    const Value x = module.Handle(id);
    if (!IsStepOfMask(x)) continue;
    number = static_cast<int>(parts.mask_inputs.size()) + program.steps_size();
    proto::Elementwise::Step& step = *program.add_steps();
    step.set_type(ToProto(x.dtype()));
    step.set_constant(ScalarOf(x).value_or(0));
    if (!ScalarOf(x)) step.set_function(FunctionOfOperands(x)->function);
    for (const Value operand : AllOperandsOf(x))
      step.add_operands(numbers.at(Module::IdOf(WithoutBroadcast(operand))));
  }
  program.add_results(numbers.rbegin()->second);
}

}  // namespace

const Node* FindAttentionInPieces(const Module& module) {
  const std::vector<bool> from_data = DependsOnData(module);
  std::vector<bool> are_scores(module.value_count());
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (node.origin.role != Role::kForward) continue;
    const auto count = [&](const std::vector<bool>& marks) {
      return std::ranges::count_if(node.operands, [&](int value) { return marks[value]; });
    };
    if (node.As<SoftmaxRows>() != nullptr && count(are_scores) > 0) return &node;
    const bool passes_on = node.op->IsView() || node.As<PointwiseFunction>() != nullptr ||
                           node.As<Concatenation>() != nullptr;
    are_scores[node.results[0]] = passes_on
                                      ? count(are_scores) > 0
                                      : node.As<Product>() != nullptr && count(from_data) == 2 &&
                                            module.value(node.results[0]).type.shape.size() > 2;
  }
  return nullptr;
}

Module PrepareAttention(Module model, const AttentionSettings& settings) {
  const std::vector<bool> from_weights = DependsOnWeights(model);
  MaskAnalysis masks;
  const auto replace = [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    const auto* attending = node.As<Attending>();
    if (attending == nullptr) return {};
    AttentionParts parts = AttentionParts::Of(*attending, rewriter.Operands(node));
    parts.attending.keeps_statistics = settings.keeps_statistics;
    parts.attending.deterministic = settings.keeps_statistics && settings.deterministic;
    const int bias = attending->has_bias ? node.operands[attending->bias_index()] : -1;
    if (bias < 0 || from_weights[bias]) return {Attend(parts)};
    parts.bias = MaskSimplifier(rewriter, attending->causal ? &masks : nullptr, parts.query.dim(2),
                                parts.key.dim(2))
                     .Run(model.Handle(bias));
    if (ScalarOf(parts.bias) == 0) parts.bias = {};
    if (parts.bias.valid() && IsSquare(parts.bias) && IsStepOfMask(parts.bias)) FoldMask(parts);
    return {Attend(parts)};
  };
  return Prune(Rewriter::Run(model, replace));
}

}  // namespace pipeshard
