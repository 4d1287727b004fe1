#include "pipeshard/compiler/rebuild/rebuild.h"

#include <cmath>
#include <numbers>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/rebuild/patterns.h"

namespace pipeshard {
namespace {

std::optional<WithNumber> SplitOffNumber(Value x, proto::Function function) {
  for (const auto& [rest, constant] : BothOrders(x, function)) {
    const std::optional<double> number = ScalarOf(constant);
    const bool in_order = function != proto::FN_DIV || rest == OperandOf(x, 0);
    if (number && in_order && rest.shape() == x.shape()) return WithNumber{rest, *number};
  }
  return std::nullopt;
}

bool IsCube(Value cube, Value x) {
  for (const auto& [square, last] : BothOrders(cube, proto::FN_MUL)) {
    if (last == x && IsFunction(square, proto::FN_MUL) && OperandOf(square, 0) == x &&
        OperandOf(square, 1) == x) {
      return true;
    }
  }
  return false;
}

// Whether `gate` is 1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)).
bool IsGeluGate(Value gate, Value x) {
  const auto [tanh, offset] = WithoutOffset(gate);
  if (offset != 1 || !IsFunction(tanh, proto::FN_TANH)) return false;
  const auto [sum, slope] = WithoutScale(OperandOf(tanh));
  if (!IsAbout(slope, std::numbers::sqrt2 * std::numbers::inv_sqrtpi)) return false;
  for (const auto& [linear, cubic] : BothOrders(sum, proto::FN_ADD)) {
    const auto [cube, weight] = WithoutScale(cubic);
    if (linear == x && IsAbout(weight, 0.044715) && IsCube(cube, x)) return true;
  }
  return false;
}

}  // namespace

WithNumber WithoutScale(Value x) {
  WithNumber scaled = {x, 1};
  while (x.dtype() == DType::kFloat32) {
    if (const auto product = SplitOffNumber(scaled.rest, proto::FN_MUL)) {
      scaled = {product->rest, scaled.number * product->number};
    } else if (const auto quotient = SplitOffNumber(scaled.rest, proto::FN_DIV)) {
      scaled = {quotient->rest, scaled.number / quotient->number};
    } else {
      break;
    }
  }
  return scaled;
}

WithNumber WithoutOffset(Value x) {
  return SplitOffNumber(x, proto::FN_ADD).value_or(WithNumber{x, 0});
}

std::vector<std::pair<Value, Value>> BothOrders(Value x, proto::Function function) {
  if (!IsFunction(x, function)) return {};
  return {{OperandOf(x, 0), OperandOf(x, 1)}, {OperandOf(x, 1), OperandOf(x, 0)}};
}

bool IsAbout(double constant, double expected) {
  return std::abs(constant - expected) <= 3e-7 * std::abs(expected);
}

Value RebuildGelu(Value x) {
  for (const auto& [half, gate] : BothOrders(x, proto::FN_MUL)) {
    const auto [input, factor] = WithoutScale(half);
    if (IsGeluGate(gate, input)) return GeluTanh(input) * (2 * factor);
  }
  return {};
}

Module Rebuild(const Module& module) {
  const Module source = Prune(module);
  const std::vector<bool> from_weights = DependsOnWeights(source);
  MaskAnalysis masks;
  const auto replace = [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    if (node.results.size() != 1) return {};
    // The analysis of masks reads buffers, through the tables.
    Module& target = rewriter.target();
    if (target.node_count() == 0) target.tables() = source.tables();
    // It would only hide a mask or a table of positions from the patterns.
    if (node.As<Detaching>() != nullptr && !from_weights[node.results[0]]) {
      return rewriter.Operands(node);
    }
    // The patterns look at a copy, whose operands are already rebuilt.
    std::vector<int> operands = node.operands;
    for (int& operand : operands) operand = Module::IdOf(rewriter.Map(operand));
    const Value copy = target.Handle(
        target.AppendOnce(node.op, operands, source.TypesOf(node).results).results[0]);
    Value whole = RebuildNorm(copy);
    if (!whole.valid()) whole = RebuildGelu(copy);
    if (!whole.valid()) whole = RebuildAttention(copy, masks);
    return {whole};
  };
  return Prune(Rewriter::Run(source, replace));
}

}  // namespace pipeshard
