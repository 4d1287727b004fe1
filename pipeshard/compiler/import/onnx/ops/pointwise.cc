// Arithmetic, logic and activations.
#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/inverse_angles.h"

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

Value HardSigmoid(Value x, double slope, double offset) {
  return Saturate(x * slope + offset, ScalarLike(x, 0), ScalarLike(x, 1));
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
  return WithRank(IntegerPower(base, exponent), node.Input(1).rank());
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

// Exporters write the logarithm of a sigmoid as just that, which is infinite at a logit of -90.
Translated TranslateLog(OnnxNode& node) {
  const Value x = node.Input(0);
  if (node.call().name() == "log") return Log(x);  // The model's author wrote it.
  if (IsFunction(x, proto::FN_SIGMOID)) return LogSigmoid(OperandOf(x));
  if (IsFunction(x, proto::FN_SUB) && ScalarOf(OperandOf(x, 0)) == 1 &&
      IsFunction(OperandOf(x, 1), proto::FN_SIGMOID)) {
    return Broadcast(LogSigmoid(-OperandOf(OperandOf(x, 1))), x.shape());
  }
  return Log(x);
}

// PyTorch's attention has a mask of bools added to its scores, as if it held numbers.
Translated TranslateAdd(OnnxNode& node) {
  const Value a = node.Input(0);
  const Value b = node.Input(1);
  if (node.call().name() == kAtenAttention && b.dtype() == DType::kBool) {
    return a + Select(b, ScalarLike(a, 0), ScalarLike(a, -INFINITY));
  }
  return WrapTo(a + b, node.DeclaredType(0));
}

Translated TranslateDropout(OnnxNode& node) {
  const bool has_seed = node.Attribute("seed") != nullptr;
  ASSIGN_OR_RETURN(const double ratio, node.KnownScalar(1, node.Float("ratio", 0.5)));
  // The exporter leaves the mode out of attention, which always drops at its rate.
  ASSIGN_OR_RETURN(const double training,
                   node.KnownScalar(2, node.call().name() == kAtenAttention ? 1 : 0));
  if (ratio != 0 && training != 0) {
    if (has_seed) return InvalidArgument("a seed of its own is not supported; use --seed");
    return Dropout(node.Input(0), ratio);
  }
  const std::string warning =
      "the model has Dropout nodes that are not in training mode, so they drop nothing; to keep "
      "them, export after model.train()";
  std::vector<std::string>& warnings = node.module().tables().warnings;
  if (ratio != 0 && std::ranges::count(warnings, warning) == 0) warnings.push_back(warning);
  node.AddOutput(Broadcast(Scalar(node.module(), DType::kBool, 1), node.Input(0).shape()));
  return node.Input(0);
}

// For arithmetic in which integers can overflow their type.
OpEntry Wrapping(OpEntry entry) {
  entry.translate = [translate = entry.translate](OnnxNode& node) -> Translated {
    ASSIGN_OR_RETURN(const Value result, translate(node));
    return WrapTo(result, node.DeclaredType(0));
  };
  return entry;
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
      {"Add", {2, 2, TranslateAdd}},
      {"Sub", Wrapping(Binary(pipeshard::operator-))},
      {"Mul", Wrapping(Binary(pipeshard::operator*))},
      {"Div", Binary(pipeshard::operator/)},
      {"Mod", {2, 2, TranslateMod}},
      {"Pow", Wrapping({2, 2, TranslatePow, 1})},
      {"Sum", Variadic(pipeshard::operator+)},
      {"Mean", {1, kAnyNumber, mean}},
      {"Max", Variadic(Maximum)},
      {"Min", Variadic(Minimum)},
      {"Clip", {1, 3, clip, 1}},
      {"Neg", Wrapping(Unary(pipeshard::operator-))},
      {"Abs", Unary(Abs)},
      {"Sign", Unary(Sign)},
      {"Floor", Unary(Floor)},
      {"Ceil", Unary([](Value x) { return -Floor(-x); })},
      {"Round", Unary(Round)},
      {"Reciprocal", Unary(Reciprocal)},
      {"Sqrt", Unary(Sqrt)},
      {"Exp", Unary(Exp)},
      {"Log", {1, 1, TranslateLog}},
      {"Erf", Unary(Erf)},
      {"Sin", Unary(Sin)},
      {"Cos", Unary(Cos)},
      {"Tan", Unary([](Value x) { return Sin(x) / Cos(x); })},
      {"Sinh", Unary(Sinh)},
      {"Cosh", Unary([](Value x) { return (Exp(x) + Exp(-x)) * 0.5; })},
      {"Atanh", Unary(Atanh)},
      {"Atan", Unary(Atan)},
      {"Asin", Unary(Asin)},
      {"Acos", Unary(Acos)},
      {"Asinh", Unary(Asinh)},
      {"Acosh", Unary(Acosh)},
  };
}

OpTable Logic() {
  const auto shift = [](OnnxNode& node) -> Translated {
    ASSIGN_OR_RETURN(const std::string direction, node.OneOf("direction", {"LEFT", "RIGHT"}));
    return (direction == "LEFT" ? ShiftLeft : ShiftRight)(node.Input(0), node.Input(1));
  };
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
      {"BitwiseAnd", Binary(BitAnd)},
      {"BitwiseOr", Binary(BitOr)},
      {"BitwiseXor", Binary(BitXor)},
      {"BitwiseNot", Wrapping(Unary(BitNot))},
      {"BitShift", Wrapping({2, 2, shift})},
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
    const double slope = node.Float("alpha", 0.2);
    const double offset = node.Float("beta", 0.5);
    if (slope == 1.0F / 6 && offset == 0.5) return SixthOfRelu6(node.Input(0));
    return HardSigmoid(node.Input(0), slope, offset);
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
      {"HardSwish", Unary([](Value x) { return x * SixthOfRelu6(x); })},
      {"Softplus", Unary(Softplus)},
      {"Softsign", Unary([](Value x) { return x / (Abs(x) + 1); })},
      {"Mish", Unary([](Value x) { return x * Tanh(Softplus(x)); })},
      {"Dropout", {1, 3, TranslateDropout, 1}},
  };
}

}  // namespace

OpTable PointwiseOps() {
  OpTable all = Arithmetic();
  all.merge(Logic());
  all.merge(Activations());
  return all;
}

}  // namespace pipeshard::onnx
