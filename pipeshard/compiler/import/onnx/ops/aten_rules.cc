// A rule is for one ONNX op of one call, often the last. It finds the call's arguments by following
// the exporter's other ops backwards, and leaves a node alone whose neighbours it does not know.
// tests/aten/calls.py has a case for each.
#include "pipeshard/compiler/import/onnx/ops/aten_rules.h"
#include "pipeshard/compiler/layers/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "pipeshard/compiler/layers/formulas.h"

namespace pipeshard::onnx {
namespace {

// `value`, with the derivative `slope` by `x` and by nothing else. `x` and `slope` must be finite.
Value WithSlope(Value value, Value x, Value slope) {
  return Detach(value) + (x - Detach(x)) * Detach(slope);
}

Translated StopGradient(OnnxNode& /*node*/, Value plain) { return Detach(plain); }

Translated KeepPaddingRow(OnnxNode& node, Value rows) {
  ASSIGN_OR_RETURN(const double by_frequency, node.call().Number(3, "scale_grad_by_freq", 0));
  if (by_frequency != 0) {
    return InvalidArgument(
        "the scale_grad_by_freq of aten.embedding is not supported; turn it off");
  }
  ASSIGN_OR_RETURN(const double padding, node.call().Number(2, "padding_idx", -1));
  if (padding < 0) return rows;
  return WithPaddingRow(rows, node.Input(1), padding);
}

Translated ClampBelow(OnnxNode& node, Value /*plain*/) {
  return Clamp(node.Input(0), node.Input(1), {});
}

// Below two equal bounds, PyTorch gives the gradient to neither.
Translated ClampAbove(OnnxNode& node, Value /*plain*/) {
  const Value high = node.Input(1);
  const Value clamped = Clamp(node.Input(0), {}, high);
  const Value x = node.Follow(0).Through("Max").value();
  if (!x.valid()) return clamped;
  const Value low = node.Follow(0).Through("Max", 1).value();
  return Select(Minimum(Less(x, low), Equal(low, high)), Detach(clamped), clamped);
}

Translated StopAtBounds(OnnxNode& node, Value /*plain*/) {
  return Saturate(node.Input(0), node.Input(1), node.Input(2));
}

Translated CopyToShape(OnnxNode& node, Value plain) {
  return Broadcast(plain, node.Input(1).shape());
}

Translated ExactLog1p(OnnxNode& node, Value plain) {
  const Value x = node.Follow(0).Through("Add").value();
  return x.valid() ? Log1p(x) : plain;
}

Translated ExactExpm1(OnnxNode& node, Value plain) {
  const Value x = node.Follow(0).Through("Exp").value();
  return x.valid() ? Expm1(x) : plain;
}

Translated FiniteLogAddExp(OnnxNode& node, Value plain) {
  const Value a = node.Follow(0).Through("Add", 0).Through("Exp").value();
  const Value b = node.Follow(0).Through("Add", 1).Through("Exp").value();
  return a.valid() && b.valid() ? LogAddExp(a, b) : plain;
}

Translated FiniteLogAddExp2(OnnxNode& node, Value plain) {
  const Value a = node.Follow(0).Through("Add", 0).Through("Pow", 1).value();
  const Value b = node.Follow(0).Through("Add", 1).Through("Pow", 1).value();
  return a.valid() && b.valid() ? LogAddExp(a * std::numbers::ln2, b * std::numbers::ln2) : plain;
}

// Each round doubles how far back the sums reach.
Translated FiniteLogCumSumExp(OnnxNode& node, Value plain) {
  Value x = node.Follow(0).Through("Log").Through("CumSum").Through("Exp").Through("Sub").value();
  if (!x.valid()) return plain;
  const std::optional<double> given =
      ScalarOf(node.Follow(0).Through("Log").Through("CumSum", 1).value());
  if (!given) return plain;
  const auto axis = static_cast<int>(*given);
  const int64_t size = x.dim(axis);
  for (int64_t reach = 1; reach < size; reach *= 2) {
    const Value sums = LogAddExp(Slice(x, axis, reach, size), Slice(x, axis, 0, size - reach));
    x = Concat({Slice(x, axis, 0, reach), sums}, axis);
  }
  return x;
}

// Binary cross-entropy is exported as its formula, with maximum(log(p), -100) for both classes.
// PyTorch's own gradient stays finite at a probability of 0.
Translated BoundedLogarithm(OnnxNode& node, Value plain) {
  const Value logarithm = node.Input(0);
  const bool adds_one = IsFunction(logarithm, proto::FN_LOG1P);
  if (ScalarOf(node.Input(1)) != -100 || !(adds_one || IsFunction(logarithm, proto::FN_LOG))) {
    return plain;
  }
  const Value x = OperandOf(logarithm);
  const Value chance = adds_one ? x + 1 : x;
  const Value rest = adds_one ? -x : -x + 1;
  return WithSlope(plain, x, rest / Maximum(chance * rest, ScalarLike(x, 1e-12)));
}

Translated SafeXLogY(OnnxNode& node, Value plain) {
  const Value x = node.Input(1);
  const Value y = node.Follow(2).Through("Where", 1).value();
  if (!y.valid()) return plain;
  return XLogY(x, y);
}

// The side that is not chosen must be finite, or its gradient of zero turns into NaN.
Translated DivideUnlessZero(OnnxNode& node, Value /*plain*/) {
  const Value divisor = node.Input(1);
  return node.Input(0) / Select(Not(divisor), ScalarLike(divisor, 1), divisor);
}

Translated RootOfVariance(OnnxNode& node, Value plain) {
  const Value x = node.Input(0);
  const absl::string_view source = node.Follow(0).call();
  if (source != "var" && source != "var_mean") return plain;
  return SafeSqrt(x);
}

// A rounded quotient may reach the next whole number, as 1 / 0.1 does.
Translated ExactFloorOfQuotient(OnnxNode& node, Value plain) {
  const Value a = node.Follow(0).Through("Div", 0).value();
  return a.valid() ? FloorDivide(a, node.Follow(0).Through("Div", 1).value()) : plain;
}

Translated ExactModulo(OnnxNode& node, Value plain) {
  const Value b = node.Follow(1).Through("Mul", 1).value();
  return b.valid() ? Modulo(node.Input(0), b) : plain;
}

// The exporter divides integers as float32.
Translated ExactIntegerQuotient(OnnxNode& node, Value plain) {
  const Trail floored = node.Follow(0);
  const Trail truncated = floored.Through("Mul").Through("Floor").Through("Abs");
  const Trail quotient = truncated.value().valid() ? truncated : floored.Through("Floor");
  const Value a = quotient.Through("Div", 0).Through("Cast").value();
  const Value b = quotient.Through("Div", 1).Through("Cast").value();
  if (a.dtype() != DType::kInt64 || b.dtype() != DType::kInt64) return plain;
  return truncated.value().valid() ? a / b : FloorDivide(a, b);
}

// The exporter hides a key with the lowest finite number, so that a query which sees none would
// average the values.
Translated HideKeysWholly(OnnxNode& node, Value plain) {
  const bool hides_if = ScalarOf(node.Input(1)) < 0 && ScalarOf(node.Input(2)) == 0;
  const bool shows_if = ScalarOf(node.Input(1)) == 0 && ScalarOf(node.Input(2)) < 0;
  if (!ScalarOf(node.Input(1)) || !ScalarOf(node.Input(2)) || !(hides_if || shows_if)) return plain;
  const Value zero = ScalarLike(plain, 0);
  const Value hidden = ScalarLike(plain, -INFINITY);
  return Broadcast(
      hides_if ? Select(node.Input(0), hidden, zero) : Select(node.Input(0), zero, hidden),
      plain.shape());
}

// With dropout attention stays in pieces, whose softmax is NaN for a query that sees no key.
Translated DropOutSeenKeys(OnnxNode& node, Value plain) {
  const Trail guarded = node.Follow(0).Through("Where", 2);
  const Value scores =
      (guarded.value().valid() ? guarded : node.Follow(0)).Through("Softmax").value();
  if (!IsFunction(scores, proto::FN_ADD)) return plain;
  ASSIGN_OR_RETURN(const double rate, node.KnownScalar(1, 0));
  return Dropout(SoftmaxOfSeenKeys(scores, OperandOf(scores, 1)), rate);
}

Translated OverrideDivisor(OnnxNode& node, Value plain) {
  ASSIGN_OR_RETURN(const double divisor, node.call().Number(6, "divisor_override", 0));
  if (divisor == 0) return plain;
  ASSIGN_OR_RETURN(const Shape window, node.KnownInts(1, "kernel_shape"));
  ASSIGN_OR_RETURN(const Shape pads, node.KnownInts(1, "pads"));
  const bool is_padded = std::ranges::count(pads, 0) != std::ssize(pads);
  if (node.Int("ceil_mode", 0) != 0 || (is_padded && node.Int("count_include_pad", 0) == 0)) {
    return InvalidArgument("the divisor_override of aten.avg_pool2d is supported only with ",
                           "count_include_pad and without ceil_mode; pad the input instead");
  }
  return plain * (static_cast<double>(NumElements(window)) / divisor);
}

Translated RefuseInputScale(OnnxNode& node, Value plain) {
  ASSIGN_OR_RETURN(const double scale, node.call().Number(3, "input_scale", 1));
  if (scale == 1) return plain;
  return InvalidArgument(
      "the input_scale of aten.elu is exported wrongly; scale the input instead");
}

struct AtenRule {
  absl::string_view call;
  absl::string_view op_type;
  Translated (*apply)(OnnxNode& node, Value plain);
};

constexpr AtenRule kAtenRules[] = {
    {"detach", "Identity", StopGradient},
    {"detach_copy", "Identity", StopGradient},
    {"embedding", "Gather", KeepPaddingRow},
    {"clamp", "Max", ClampBelow},
    {"clamp", "Min", ClampAbove},
    {"clamp_min", "Max", ClampBelow},
    {"clamp_max", "Min", ClampAbove},
    {"hardtanh", "Clip", StopAtBounds},
    {"relu6", "Clip", StopAtBounds},
    {"copy", "CastLike", CopyToShape},
    {"log1p", "Log", ExactLog1p},
    {"expm1", "Sub", ExactExpm1},
    {"special_expm1", "Sub", ExactExpm1},
    {"logaddexp", "Log", FiniteLogAddExp},
    {"logaddexp2", "Log", FiniteLogAddExp2},
    {"logcumsumexp", "Add", FiniteLogCumSumExp},
    {"maximum", "Max", BoundedLogarithm},
    {"xlogy", "Where", SafeXLogY},
    {"sinc", "Div", DivideUnlessZero},
    {"special_sinc", "Div", DivideUnlessZero},
    {"sqrt", "Sqrt", RootOfVariance},
    {"floor_divide", "Floor", ExactFloorOfQuotient},
    {"div", "Floor", ExactFloorOfQuotient},
    {"div", "CastLike", ExactIntegerQuotient},
    {"remainder", "Sub", ExactModulo},
    {kAtenAttention, "Where", HideKeysWholly},
    {kAtenAttention, "Dropout", DropOutSeenKeys},
    {"avg_pool2d", "AveragePool", OverrideDivisor},
    {"elu", "Elu", RefuseInputScale},
};

}  // namespace

Translated ObeyAtenCall(OnnxNode& node, Value plain) {
  for (const AtenRule& rule : kAtenRules) {
    if (rule.call == node.call().name() && rule.op_type == node.proto().op_type()) {
      return rule.apply(node, plain);
    }
  }
  return plain;
}

}  // namespace pipeshard::onnx
