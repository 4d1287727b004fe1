#include "pipeshard/compiler/passes/loss.h"

#include <array>
#include <set>
#include <vector>

#include "pipeshard/compiler/layers/losses.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/rebuild/patterns.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr const char* kTokenInput = "input_ids";

// "input_ids", or else the only input of this type. Empty if there is no such input.
std::string TokenInput(const Module& module, const TensorType& type) {
  std::vector<std::string> names;
  for (const InputEntry& input : module.tables().inputs) {
    if (TypeOf(input.description) != type) continue;
    if (input.description.name() == kTokenInput) return kTokenInput;
    names.push_back(input.description.name());
  }
  return names.size() == 1 ? names[0] : "";
}

// The labels move, and not the logits, which are far larger.
Value ShiftLeft(Value labels) {
  Shape last = labels.shape();
  last.back() = 1;
  return Concat(
      {Slice(labels, -1, 1, labels.dim(-1)), Broadcast(ScalarLike(labels, kIgnoredLabel), last)},
      -1);
}

LossValues AddCrossEntropy(Value logits, bool shifted) {
  Module& module = Module::Of(logits);
  const TensorType type = {DType::kInt64, Shape(logits.shape().begin(), logits.shape().end() - 1)};
  const std::string stand_in = shifted ? TokenInput(module, type) : "";
  Value labels = AddInput(module, kLabelsInput, type);
  if (!labels.valid()) return {};
  proto::Input& description = module.tables().inputs.back().description;
  description.set_default_input(stand_in);
  description.mutable_range()->set_limit(logits.dim(-1));
  description.mutable_range()->set_allows_ignored_label(true);

  if (shifted) labels = ShiftLeft(labels);
  const Value counted =
      Cast(Not(Equal(labels, ScalarLike(labels, kIgnoredLabel))), DType::kFloat32);
  return {WeightedMean({CrossEntropyLosses(logits, labels), counted}), SumAll(counted),
          std::vector{logits}};
}

LossValues AddMeanSquaredError(Value output) {
  const Value error = output - AddInput(Module::Of(output), kLabelsInput, output.type());
  return {SumAll(error * error) * (1 / static_cast<double>(NumElements(output.shape()))),
          {},
          std::vector{output}};
}

// What `x` is a sum of, in any shape.
Value Summand(Value x) {
  const auto is_sum = [](const Reduction* reduction) {
    return reduction != nullptr && reduction->kind == proto::Reduce::SUM;
  };
  while (Match<Reshaping>(x) != nullptr || is_sum(Match<Reduction>(x))) x = OperandOf(x);
  return x;
}

// Whether `x` is a selection with this number as one of its operands.
bool Selects(Value x, int operand, double number) {
  return IsFunction(x, proto::FN_SELECT) && ScalarOf(OperandOf(x, operand)) == number;
}

// Which labels count, if `x` is a mean over labels as the ONNX import writes it: the sum of
// select(counted, losses, 0), divided by select(total is 0, 1, total). Or else invalid.
Value CountedLabels(Value x) {
  if (!IsFunction(x, proto::FN_DIV) || !Selects(OperandOf(x, 1), 1, 1)) return {};
  const Value losses = Summand(OperandOf(x, 0));
  return Selects(losses, 2, 0) ? OperandOf(losses, 0) : Value();
}

// The labels of a loss that is a sum of scaled means over labels. Invalid if it has any other term,
// which trains without labels too.
Value CountLabels(Value loss) {
  const std::vector<bool> from_weights = DependsOnWeights(Module::Of(loss));
  Value count;
  std::set<int> seen;
  for (std::vector<Value> terms = {loss}; !terms.empty();) {
    const Value term = terms.back();
    terms.pop_back();
    if (!seen.insert(Module::IdOf(term)).second) continue;
    if (const Value inner = WithoutScale(Summand(term)).rest; inner != term) {
      terms.push_back(inner);
    } else if (IsFunction(term, proto::FN_ADD)) {
      terms.insert(terms.end(), {OperandOf(term, 0), OperandOf(term, 1)});
    } else {
      const Value counted = CountedLabels(term);
      if (!counted.valid() || from_weights[Module::IdOf(counted)]) return {};
      const Value own = SumAll(Cast(counted, DType::kFloat32));
      count = count.valid() ? count + own : own;
    }
  }
  return count;
}

// The operands in which `x` is linear, if it is so in all that depend on the data.
std::vector<Value> LinearParts(Value x, const std::vector<bool>& from_data) {
  const auto is_fixed = [&](int operand) {
    return !from_data[Module::IdOf(OperandOf(x, operand))];
  };
  if (Summand(x) != x) return {Summand(x)};
  if (IsFunction(x, proto::FN_NEG)) return {OperandOf(x)};
  if (IsFunction(x, proto::FN_ADD) || IsFunction(x, proto::FN_SUB) ||
      (IsFunction(x, proto::FN_MUL) && (is_fixed(0) || is_fixed(1))) ||
      (IsFunction(x, proto::FN_DIV) && is_fixed(1))) {
    return {OperandOf(x, 0), OperandOf(x, 1)};
  }
  return {};
}

// With `counts_labels`, all terms are means over labels. They must be plain ones, over the same.
std::optional<std::vector<Value>> SummandsOf(Value loss, bool counts_labels) {
  const std::vector<bool> from_data = DependsOnData(Module::Of(loss));
  std::vector<Value> summands;
  Value divisor;
  std::set<int> seen;
  for (std::vector<Value> terms = {loss}; !terms.empty();) {
    const Value term = terms.back();
    terms.pop_back();
    if (!from_data[Module::IdOf(term)] || !seen.insert(Module::IdOf(term)).second) continue;
    if (const std::vector<Value> parts = LinearParts(term, from_data); !parts.empty()) {
      terms.insert(terms.end(), parts.begin(), parts.end());
    } else if (!counts_labels || !CountedLabels(term).valid()) {
      summands.push_back(term);
    } else {
      const Value weights = Summand(OperandOf(OperandOf(term, 1), 2));
      if (!IsFunction(weights, proto::FN_CAST) || (divisor.valid() && weights != divisor))
        return {};
      divisor = weights;
      summands.push_back(Summand(OperandOf(term, 0)));
    }
  }
  return summands;
}

absl::StatusOr<LossValues> AddModelLoss(Value output) {
  if (output.dtype() != DType::kFloat32 || NumElements(output.shape()) != 1) {
    return InvalidArgument(
        "the model's own loss must be its first output, a single float, and that is ",
        output.type().ToString());
  }
  Module::Of(output).set_origin({.name = "loss"});
  const Value count = CountLabels(output);
  return LossValues{Reshape(output, {}), count, SummandsOf(output, count.valid())};
}

}  // namespace

absl::StatusOr<LossValues> AddLoss(Value output, const Loss& loss, int64_t batch) {
  if (std::holds_alternative<ModelLoss>(loss)) return AddModelLoss(output);
  const bool squared = std::holds_alternative<MeanSquaredError>(loss);
  const bool shifted = std::holds_alternative<NextToken>(loss);
  const int least_rank = squared ? 1 : (shifted ? 3 : 2);
  if (output.dtype() != DType::kFloat32 || output.rank() < least_rank || output.dim(0) != batch ||
      NumElements(output.shape()) == 0) {
    const char* rest = squared ? "..." : (shifted ? "positions,classes" : "...,classes");
    return InvalidArgument("the ", NameOf(loss), " loss needs an output of floats [", batch, ",",
                           rest, "], and the model gives ", output.type().ToString());
  }
  Module& module = Module::Of(output);
  module.set_origin({.name = "loss"});
  const LossValues values =
      squared ? AddMeanSquaredError(output) : AddCrossEntropy(output, shifted);
  RETURN_IF_ERROR(At("adding the loss", module.status()));
  return values;
}

const char* NameOf(const Loss& loss) {
  return std::array{"cross-entropy", "next-token", "mse", "model"}[loss.index()];
}

}  // namespace pipeshard
