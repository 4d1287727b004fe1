// Arithmetic, logic, casts and activations.
#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/onnx/node.h"
#include "pipeshard/compiler/onnx/tensors.h"

namespace pipeshard::onnx {
namespace {

using UnaryFunction = Value (*)(Value);
using BinaryFunction = Value (*)(Value, Value);

OpEntry Unary(UnaryFunction function) {
  return {1, 1, [=](OnnxNode& node) -> Translated { return function(node.Input(0)); }};
}

OpEntry Binary(BinaryFunction function) {
  return {2, 2,
          [=](OnnxNode& node) -> Translated { return function(node.Input(0), node.Input(1)); }};
}

Value FoldInputs(const OnnxNode& node, BinaryFunction function) {
  Value result = node.Input(0);
  for (int i = 1; i < node.proto().input_size(); ++i) result = function(result, node.Input(i));
  return result;
}

OpEntry Variadic(BinaryFunction function) {
  return {1, kAnyNumber, [=](OnnxNode& node) -> Translated { return FoldInputs(node, function); }};
}

Value IsPositive(Value x) { return Less(ScalarLike(x, 0), x); }
Value IsNegative(Value x) { return Less(x, ScalarLike(x, 0)); }
Value Reciprocal(Value x) { return ScalarLike(x, 1) / x; }
Value Sign(Value x) { return Cast(IsPositive(x), x.dtype()) - Cast(IsNegative(x), x.dtype()); }

Value Apply(proto::Function function, Value x) { return Pointwise(function, {x}, x.dtype()); }

Value RoundDown(Value x) { return IsFloat(x.dtype()) ? Apply(proto::FN_FLOOR, x) : x; }

// A tie goes to the even number.
Value Round(Value x) {
  const Value below = RoundDown(x);
  const Value half = ScalarLike(x, 0.5);
  const Value is_odd = Less(RoundDown(below * 0.5) * 2, below);
  const Value goes_up = Select(is_odd, LessEqual(half, x - below), Less(half, x - below));
  return below + Cast(goes_up, x.dtype());
}

// With the sign of `a`, as in C.
Value Remainder(Value a, Value b) {
  if (!IsFloat(a.dtype())) return a - a / b * b;
  const Value quotient = a / b;
  const Value whole = Sign(quotient) * RoundDown(Abs(quotient));
  return Select(Not(whole), a, a - whole * b);  // `b` may be infinite.
}

Value Sinh(Value x) { return (Apply(proto::FN_EXPM1, x) - Apply(proto::FN_EXPM1, -x)) * 0.5; }
Value Atanh(Value x) { return (Apply(proto::FN_LOG1P, x) - Apply(proto::FN_LOG1P, -x)) * 0.5; }

// With `low` or `high` left out, that side is open. At a bound the gradient passes, as in PyTorch.
Value Clamp(Value x, Value low, Value high) {
  if (low.valid()) x = Select(Less(x, low), low, x);
  return high.valid() ? Select(Less(high, x), high, x) : x;
}

Value HardSigmoid(Value x, double slope, double offset) {
  return Clamp(x * slope + offset, ScalarLike(x, 0), ScalarLike(x, 1));
}

Value Softplus(Value x) {
  return Maximum(x, ScalarLike(x, 0)) + Apply(proto::FN_LOG1P, Exp(-Abs(x)));
}
Value Leaky(Value x, Value slope) { return Select(IsPositive(x), x, x * slope); }

Value Elu(Value x, double alpha) {
  // The side that is not chosen must not overflow, or its zero gradient would turn into NaN.
  const Value negative = Select(IsPositive(x), ScalarLike(x, 0), x);
  return Select(IsPositive(x), x, Apply(proto::FN_EXPM1, negative) * alpha);
}

Translated TranslateSelu(OnnxNode& node) {
  return Elu(node.Input(0), node.Float("alpha", 1.6732632423543772)) *
         node.Float("gamma", 1.0507009873554805);
}

Translated TranslateCelu(OnnxNode& node) {
  const double alpha = node.Float("alpha", 1);
  if (!(alpha > 0)) return InvalidArgument("its alpha must be above 0");
  return Elu(node.Input(0) * (1 / alpha), 1) * alpha;
}

Translated TranslateShrink(OnnxNode& node) {
  const Value x = node.Input(0);
  const Value is_small = LessEqual(Abs(x), ScalarLike(x, node.Float("lambd", 0.5)));
  return Select(is_small, ScalarLike(x, 0), x - Sign(x) * node.Float("bias", 0));
}

Translated TranslateThresholdedRelu(OnnxNode& node) {
  const Value x = node.Input(0);
  return Select(Less(ScalarLike(x, node.Float("alpha", 1)), x), x, ScalarLike(x, 0));
}

Translated TranslateGelu(OnnxNode& node) {
  const std::string approximation = node.String("approximate", "none");
  if (approximation == "none") return Gelu(node.Input(0));
  if (approximation == "tanh") return GeluTanh(node.Input(0));
  return InvalidArgument("the approximation '", approximation, "' is not supported");
}

Translated TranslatePow(OnnxNode& node) {
  const Value base = node.Input(0);
  if (base.dtype() == DType::kFloat32) return Pow(base, Cast(node.Input(1), DType::kFloat32));
  ASSIGN_OR_RETURN(const double exponent, node.KnownScalar(1, 0));
  if (!(exponent >= 0 && exponent < 64) || exponent != std::floor(exponent)) {
    return InvalidArgument("an integer's exponent must be a whole number from 0 to 63");
  }
  Value power = Broadcast(ScalarLike(base, 1), base.shape());
  for (int i = 0; i < static_cast<int>(exponent); ++i) power = power * base;
  return WithRank(power, node.Input(1).rank());
}

Translated TranslateMod(OnnxNode& node) {
  return (node.Int("fmod", 0) != 0 ? Remainder : Modulo)(node.Input(0), node.Input(1));
}

Translated TranslateIsInf(OnnxNode& node) {
  const Value x = node.Input(0);
  Value result = Broadcast(Scalar(node.module(), DType::kBool, 0), x.shape());
  if (node.Int("detect_negative", 1) != 0) result = Equal(x, ScalarLike(x, -INFINITY));
  if (node.Int("detect_positive", 1) == 0) return result;
  return Maximum(result, Equal(x, ScalarLike(x, INFINITY)));
}

Translated CastInput(OnnxNode& node, DType dtype) {
  node.Ignore("saturate");  // These two concern only 8-bit floats.
  node.Ignore("round_mode");
  return Cast(node.Input(0), dtype);
}

Translated TranslateCast(OnnxNode& node) {
  ASSIGN_OR_RETURN(const DType dtype, DTypeOf(node.Int("to", 0)));
  return CastInput(node, dtype);
}

Translated TranslateDropout(OnnxNode& node) {
  const bool has_seed = node.Attribute("seed") != nullptr;
  ASSIGN_OR_RETURN(const double ratio, node.KnownScalar(1, node.Float("ratio", 0.5)));
  ASSIGN_OR_RETURN(const double training, node.KnownScalar(2, 0));
  if (ratio != 0 && training != 0) {
    if (has_seed) return InvalidArgument("a seed of its own is not supported; use --seed");
    return Dropout(node.Input(0), ratio);
  }
  const std::string warning =
      "the model has Dropout nodes that are not in training mode, so they drop nothing; to keep "
      "the "
      "dropout of attention, export with attn_implementation=\"eager\"";
  std::vector<std::string>& warnings = node.module().tables().warnings;
  if (ratio != 0 && std::ranges::count(warnings, warning) == 0) warnings.push_back(warning);
  node.AddOutput(Broadcast(Scalar(node.module(), DType::kBool, 1), node.Input(0).shape()));
  return node.Input(0);
}

OpTable Arithmetic() {
  const auto mean = [](OnnxNode& node) {
    return FoldInputs(node, pipeshard::operator+) * (1.0 / node.proto().input_size());
  };
  const auto clip = [](OnnxNode& node) {
    return Clamp(node.Input(0), node.Input(1), node.Input(2));
  };
  return {
      {"Identity", Unary([](Value x) { return x; })},
      {"Cast", {1, 1, TranslateCast}},
      {"CastLike", {2, 2, [](OnnxNode& node) { return CastInput(node, node.Input(1).dtype()); }}},
      {"Add", Binary(pipeshard::operator+)},
      {"Sub", Binary(pipeshard::operator-)},
      {"Mul", Binary(pipeshard::operator*)},
      {"Div", Binary(pipeshard::operator/)},
      {"Mod", {2, 2, TranslateMod}},
      {"Pow", {2, 2, TranslatePow, 1}},
      {"Sum", Variadic(pipeshard::operator+)},
      {"Mean", {1, kAnyNumber, mean}},
      {"Max", Variadic(Maximum)},
      {"Min", Variadic(Minimum)},
      {"Clip", {1, 3, clip, 1}},
      {"Neg", Unary(pipeshard::operator-)},
      {"Abs", Unary(Abs)},
      {"Sign", Unary(Sign)},
      {"Floor", Unary(RoundDown)},
      {"Ceil", Unary([](Value x) { return -RoundDown(-x); })},
      {"Round", Unary(Round)},
      {"Reciprocal", Unary(Reciprocal)},
      {"Sqrt", Unary(Sqrt)},
      {"Exp", Unary(Exp)},
      {"Log", Unary(Log)},
      {"Erf", Unary(Erf)},
      {"Sin", Unary(Sin)},
      {"Cos", Unary(Cos)},
      {"Tan", Unary([](Value x) { return Sin(x) / Cos(x); })},
      {"Sinh", Unary(Sinh)},
      {"Cosh", Unary([](Value x) { return (Exp(x) + Exp(-x)) * 0.5; })},
      {"Atanh", Unary(Atanh)},
  };
}

OpTable Logic() {
  const auto where = [](OnnxNode& node) {
    return Select(node.Input(0), node.Input(1), node.Input(2));
  };
  return {
      {"Equal", Binary(Equal)},
      {"Less", Binary(Less)},
      {"LessOrEqual", Binary(LessEqual)},
      {"Greater", Binary([](Value a, Value b) { return Less(b, a); })},
      {"GreaterOrEqual", Binary([](Value a, Value b) { return LessEqual(b, a); })},
      {"Not", Unary(Not)},
      {"And", Binary(Minimum)},
      {"Or", Binary(Maximum)},
      {"Xor", Binary([](Value a, Value b) { return Not(Equal(a, b)); })},
      {"IsNaN", Unary(IsNan)},
      {"IsInf", {1, 1, TranslateIsInf}},
      {"Where", {3, 3, where}},
  };
}

OpTable Activations() {
  const auto leaky_relu = [](OnnxNode& node) {
    return Leaky(node.Input(0), ScalarLike(node.Input(0), node.Float("alpha", 0.01)));
  };
  const auto hard_sigmoid = [](OnnxNode& node) {
    return HardSigmoid(node.Input(0), node.Float("alpha", 0.2), node.Float("beta", 0.5));
  };
  const auto swish = [](OnnxNode& node) {
    return node.Input(0) * Sigmoid(node.Input(0) * node.Float("alpha", 1));
  };
  return {
      {"Relu", Unary(Relu)},
      {"LeakyRelu", {1, 1, leaky_relu}},
      {"PRelu", Binary(Leaky)},
      {"Elu", {1, 1, [](OnnxNode& node) { return Elu(node.Input(0), node.Float("alpha", 1)); }}},
      {"Selu", {1, 1, TranslateSelu}},
      {"Celu", {1, 1, TranslateCelu}},
      {"Shrink", {1, 1, TranslateShrink}},
      {"ThresholdedRelu", {1, 1, TranslateThresholdedRelu}},
      {"Gelu", {1, 1, TranslateGelu}},
      {"Tanh", Unary(Tanh)},
      {"Sigmoid", Unary(Sigmoid)},
      {"HardSigmoid", {1, 1, hard_sigmoid}},
      {"Swish", {1, 1, swish}},
      {"HardSwish", Unary([](Value x) { return x * HardSigmoid(x, 1.0 / 6, 0.5); })},
      {"Softplus", Unary(Softplus)},
      {"Softsign", Unary([](Value x) { return x / (Abs(x) + 1); })},
      {"Mish", Unary([](Value x) { return x * Tanh(Softplus(x)); })},
      {"Dropout", {1, 3, TranslateDropout, 1}},
  };
}

}  // namespace

Value Modulo(Value a, Value b) {
  const Value remainder = Remainder(a, b);
  return Select(IsNegative(remainder * Sign(b)), remainder + b, remainder);
}

OpTable PointwiseOps() {
  OpTable all = Arithmetic();
  all.merge(Logic());
  all.merge(Activations());
  return all;
}

}  // namespace pipeshard::onnx
