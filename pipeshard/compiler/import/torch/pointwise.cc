// Ops on each element, and casts.
#include <cmath>
#include <numbers>

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/inverse_angles.h"

namespace pipeshard::aten {
namespace {

using UnaryFunction = Value (*)(Value);
using BinaryFunction = Value (*)(Value, Value);

// Bools are added and multiplied as integers.
Value Operand(Translation& call, const char* name) {
  return call.As(name, call.dtype() == DType::kBool ? DType::kInt64 : call.dtype());
}

Translator Unary(UnaryFunction function) {
  return [=](Translation& call) { return function(Operand(call, "self")); };
}

// For a function that leaves integers as they are.
Translator Rounding(UnaryFunction function) {
  return [=](Translation& call) {
    return IsFloat(call.dtype()) ? function(call.Self()) : call.Self();
  };
}

Translator Binary(BinaryFunction function) {
  return [=](Translation& call) {
    const Value a = Operand(call, "self");
    return function(a, Operand(call, "other"));
  };
}

Value Scaled(Translation& call, const char* name) {
  return Operand(call, name) * call.Number("alpha", 1);
}

Translator Comparing(BinaryFunction function) {
  return [=](Translation& call) {
    const auto is_float = [&](const char* name) {
      return call.IsTensor(name) ? IsFloat(call.Tensor(name).dtype())
                                 : std::fmod(call.Number(name), 1) != 0;
    };
    const DType dtype = is_float("self") || is_float("other") ? DType::kFloat32 : DType::kInt64;
    const Value a = call.As("self", dtype);
    return function(a, call.As("other", dtype));
  };
}

Translator Logical(BinaryFunction function) {
  return [=](Translation& call) {
    const Value a = call.As("self", DType::kBool);
    return function(a, call.As("other", DType::kBool));
  };
}

Translator Bitwise(BinaryFunction function) {
  return [=](Translation& call) {
    const Value a = call.As("self", call.dtype());
    return function(a, call.As("other", call.dtype()));
  };
}

Value Differ(Value a, Value b) { return Not(Equal(a, b)); }
Value Truncate(Value x) { return Select(IsNegative(x), -Floor(-x), Floor(x)); }

Value TranslateDivision(Translation& call) {
  const Value a = Operand(call, "self");
  const Value b = Operand(call, "other");
  const std::string rounding = call.Text("rounding_mode");
  if (rounding == "floor") return FloorDivide(a, b);
  return rounding == "trunc" && IsFloat(a.dtype()) ? Truncate(a / b) : a / b;
}

Value TranslatePower(Translation& call) {
  const Value base = Operand(call, "self");
  if (IsFloat(base.dtype())) return Pow(base, Operand(call, "exponent"));
  return IntegerPower(base, call.Number("exponent"));
}

Value TranslateRound(Translation& call) {
  const Value x = call.Self();
  const double decimals = call.Number("decimals");
  if (!IsFloat(x.dtype())) return decimals == 0 ? x : call.module().Fail("it takes floats");
  if (decimals == 0) return Round(x);
  const Value scale = ScalarLike(x, std::pow(10, std::abs(decimals)));
  return decimals < 0 ? Round(x / scale) * scale : Round(x * scale) / scale;
}

Value TranslateSoftplus(Translation& call) {
  const Value x = call.Self();
  const double beta = call.Number("beta", 1);
  const Value is_linear = Less(ScalarLike(x, call.Number("threshold", 20)), x * beta);
  return Select(is_linear, x, Softplus(x * beta) * (1 / beta));
}

Value TranslateElu(Translation& call) {
  const Value x = call.Self();
  const Value below = Elu(x * call.Number("input_scale", 1), call.Number("alpha", 1));
  return Select(IsPositive(x), x, below) * call.Number("scale", 1);
}

Value TranslateClamp(Translation& call) {
  const Value x = Operand(call, "self");
  const Value low = Operand(call, "min");
  return Clamp(x, low, Operand(call, "max"));
}

Value TranslateDropout(Translation& call) {
  const Value x = call.Self();
  const double rate = call.Number("p");
  if (!call.Flag("train")) return x;
  if (rate == 1) return x * 0.0;
  if (call.op() == "dropout") return Dropout(x, rate);
  Shape channels(x.rank(), 1);
  std::copy_n(x.shape().begin(), std::min(x.rank(), 2), channels.begin());
  return x * Dropout(Broadcast(ScalarLike(x, 1), channels), rate);
}

Value CopyFrom(Translation& call, const char* source) {
  call.Ignore("self");
  return call.As(source, call.dtype());
}

Value TranslateCast(Translation& call) {
  call.Ignore("other");
  return call.Self();
}

OpTable Arithmetic() {
  return {
      {"add",
       [](Translation& call) {
         const Value a = Operand(call, "self");
         return a + Scaled(call, "other");
       }},
      {"sub",
       [](Translation& call) {
         const Value a = Operand(call, "self");
         return a - Scaled(call, "other");
       }},
      {"rsub",
       [](Translation& call) {
         const Value a = Operand(call, "other");
         return a - Scaled(call, "self");
       }},
      {"mul", Binary(pipeshard::operator*)},
      {"div", TranslateDivision},
      {"true_divide", TranslateDivision},
      {"floor_divide", Binary(FloorDivide)},
      {"remainder", Binary(Modulo)},
      {"fmod", Binary(Remainder)},
      {"pow", TranslatePower},
      {"maximum", Binary(Maximum)},
      {"minimum", Binary(Minimum)},
      {"xlogy", Binary(XLogY)},
      {"logaddexp", Binary(LogAddExp)},
      {"neg", Unary(pipeshard::operator-)},
      {"abs", Unary(Abs)},
      {"sign", Unary(Sign)},
      {"sgn", Unary(Sign)},
      {"floor", Rounding(Floor)},
      {"ceil", Rounding([](Value x) { return -Floor(-x); })},
      {"round", TranslateRound},
      {"trunc", Rounding(Truncate)},
      {"clamp", TranslateClamp},
      {"clamp_min", TranslateClamp},
      {"clamp_max", TranslateClamp},
  };
}

OpTable Functions() {
  return {
      {"reciprocal", Unary(Reciprocal)},
      {"sqrt", Unary(Sqrt)},
      {"rsqrt", Unary([](Value x) { return Reciprocal(Sqrt(x)); })},
      {"exp", Unary(Exp)},
      {"exp2", Unary([](Value x) { return Pow(ScalarLike(x, 2), x); })},
      {"expm1", Unary(Expm1)},
      {"log", Unary(Log)},
      {"log2", Unary([](Value x) { return Log(x) / ScalarLike(x, std::numbers::ln2); })},
      {"log10", Unary([](Value x) { return Log(x) / ScalarLike(x, std::numbers::ln10); })},
      {"log1p", Unary(Log1p)},
      {"erf", Unary(Erf)},
      {"sin", Unary(Sin)},
      {"cos", Unary(Cos)},
      {"tan", Unary([](Value x) { return Sin(x) / Cos(x); })},
      {"sinh", Unary(Sinh)},
      {"cosh", Unary([](Value x) { return (Exp(x) + Exp(-x)) * 0.5; })},
      {"tanh", Unary(Tanh)},
      {"atanh", Unary(Atanh)},
      {"atan", Unary(Atan)},
      {"asin", Unary(Asin)},
      {"acos", Unary(Acos)},
      {"asinh", Unary(Asinh)},
      {"acosh", Unary(Acosh)},
      {"atan2", Binary(Atan2)},
      {"sigmoid", Unary(Sigmoid)},
  };
}

OpTable Activations() {
  return {
      {"relu", Unary(Relu)},
      {"relu6", Unary([](Value x) { return Saturate(x, ScalarLike(x, 0), ScalarLike(x, 6)); })},
      {"silu", Unary(Silu)},
      {"gelu",
       [](Translation& call) {
         return (call.Text("approximate") == "tanh" ? GeluTanh : Gelu)(call.Self());
       }},
      {"mish", Unary([](Value x) { return x * Tanh(Softplus(x)); })},
      {"softplus", TranslateSoftplus},
      {"log_sigmoid", Unary(LogSigmoid)},
      {"elu", TranslateElu},
      {"leaky_relu",
       [](Translation& call) {
         const Value x = call.Self();
         return Leaky(x, Operand(call, "negative_slope"));
       }},
      {"hardtanh",
       [](Translation& call) {
         const Value x = call.Self();
         const Value low = Operand(call, "min_val");
         return Saturate(x, low, Operand(call, "max_val"));
       }},
      {"hardsigmoid", Unary(SixthOfRelu6)},
      {"hardswish", Unary([](Value x) { return x * SixthOfRelu6(x); })},
      {"dropout", TranslateDropout},
      {"feature_dropout", TranslateDropout},
  };
}

OpTable Choices() {
  const auto choose = [](const char* condition, const char* chosen, const char* otherwise) {
    return [=](Translation& call) {
      const Value where = call.As(condition, DType::kBool);
      const Value value = call.As(chosen, call.dtype());
      return Select(where, value, call.As(otherwise, call.dtype()));
    };
  };
  return {
      {"eq", Comparing(Equal)},
      {"ne", Comparing(Differ)},
      {"lt", Comparing(Less)},
      {"le", Comparing(LessEqual)},
      {"gt", Comparing([](Value a, Value b) { return Less(b, a); })},
      {"ge", Comparing([](Value a, Value b) { return LessEqual(b, a); })},
      {"isnan", [](Translation& call) { return IsNan(call.As("self", DType::kFloat32)); }},
      {"logical_not", [](Translation& call) { return Not(call.As("self", DType::kBool)); }},
      {"logical_and", Logical(Minimum)},
      {"logical_or", Logical(Maximum)},
      {"logical_xor", Logical(Differ)},
      {"bitwise_not", [](Translation& call) { return BitNot(call.Self()); }},
      {"bitwise_and", Bitwise(BitAnd)},
      {"bitwise_or", Bitwise(BitOr)},
      {"bitwise_xor", Bitwise(BitXor)},
      {"bitwise_left_shift", Bitwise(ShiftLeft)},
      {"bitwise_right_shift", Bitwise(ShiftRight)},
      {"where", choose("condition", "self", "other")},
      {"masked_fill", choose("mask", "value", "self")},
  };
}

}  // namespace

OpTable PointwiseOps() {
  OpTable ops = {
      {"copy", [](Translation& call) { return CopyFrom(call, "src"); }},
      {"fill", [](Translation& call) { return CopyFrom(call, "value"); }},
  };
  for (const char* name : {"to", "_to_copy", "type_as", "clone", "lift_fresh_copy"}) {
    ops.emplace(name, TranslateCast);
  }
  for (const auto family : {Arithmetic, Functions, Activations, Choices}) ops.merge(family());
  return ops;
}

}  // namespace pipeshard::aten
