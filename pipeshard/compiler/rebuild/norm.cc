// A norm is rebuilt in steps: first with a scale of ones, which then takes in the model's scale and
// bias as the pass comes to them.
#include "pipeshard/compiler/rebuild/patterns.h"

namespace pipeshard {
namespace {

// The value that `mean` averages along its last axis, or an invalid one.
Value Averaged(Value mean) {
  const auto [sum, factor] = WithoutScale(mean);
  const auto* reduction = Match<Reduction>(sum);
  if (reduction == nullptr || reduction->kind != proto::Reduce::SUM) return {};
  const Value x = OperandOf(sum);
  const bool only_last = sum.dim(-1) == 1 && NumElements(sum.shape()) == AsRows(x.shape())[0];
  return only_last && IsAbout(factor * static_cast<double>(x.dim(-1)), 1) ? x : Value();
}

// x / deviation as a norm, if the deviation is sqrt(mean(x * x) + epsilon).
Value PlainNorm(Value x, Value deviation) {
  if (!IsFunction(deviation, proto::FN_SQRT)) return {};
  const auto [mean, epsilon] = WithoutOffset(OperandOf(deviation));
  const Value squares = Averaged(mean);
  if (!IsFunction(squares, proto::FN_MUL) || OperandOf(squares, 0) != x ||
      OperandOf(squares, 1) != x) {
    return {};
  }
  const Value ones = Broadcast(ScalarLike(x, 1), {x.dim(-1)});
  if (IsFunction(x, proto::FN_SUB) && Averaged(OperandOf(x, 1)) == OperandOf(x, 0)) {
    return LayerNorm(OperandOf(x, 0), ones, {}, epsilon);
  }
  return RmsNorm(x, ones, epsilon);
}

// The attributes of a norm that has no bias, if `columns` has one element for each of its columns.
const Normalization* MatchWithoutBias(Value norm, Value columns) {
  const auto* normalization = Match<Normalization>(norm);
  if (normalization == nullptr || columns.shape() != Shape{norm.dim(-1)}) return nullptr;
  const Node& node = Module::Of(norm).producer(Module::IdOf(norm));
  return node.operands.size() == 2 ? normalization : nullptr;
}

Value WithScale(Value norm, Value scale) {
  const Normalization* normalization = MatchWithoutBias(norm, scale);
  if (normalization == nullptr || ScalarOf(OperandOf(norm, 1)) != 1) return {};
  return normalization->subtract_mean
             ? LayerNorm(OperandOf(norm), scale, {}, normalization->epsilon)
             : RmsNorm(OperandOf(norm), scale, normalization->epsilon);
}

}  // namespace

Value RebuildNorm(Value x) {
  if (IsFunction(x, proto::FN_DIV)) return PlainNorm(OperandOf(x, 0), OperandOf(x, 1));
  for (const auto& [first, second] : BothOrders(x, proto::FN_MUL)) {
    const bool divides = IsFunction(second, proto::FN_DIV) && ScalarOf(OperandOf(second, 0)) == 1;
    const Value norm = divides ? PlainNorm(first, OperandOf(second, 1)) : WithScale(first, second);
    if (norm.valid() && norm.shape() == x.shape()) return norm;
  }
  for (const auto& [norm, bias] : BothOrders(x, proto::FN_ADD)) {
    const Normalization* normalization = MatchWithoutBias(norm, bias);
    if (normalization != nullptr && normalization->subtract_mean) {
      return LayerNorm(OperandOf(norm), OperandOf(norm, 1), bias, normalization->epsilon);
    }
  }
  return {};
}

}  // namespace pipeshard
