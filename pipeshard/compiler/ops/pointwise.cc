// Pointwise functions. They have no kernels of their own: lowering/task_writer.cc gathers them into
// elementwise programs.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/ascii.h"
#include "pipeshard/base/bfloat16.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/float16.h"
#include "pipeshard/base/random.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/kernels/functions.h"

namespace pipeshard {
namespace {

using proto::Function;

std::string FunctionName(Function function) {
  return absl::AsciiStrToLower(proto::Function_Name(function).substr(sizeof("FN_") - 1));
}

double CastTo(DType dtype, double x) {
  if (dtype == DType::kBool) return x != 0 ? 1 : 0;
  return dtype == DType::kInt64 ? static_cast<double>(SaturateToInt64(x)) : x;
}

// `gradient` where `winner` is larger and, as in PyTorch, half of it at a tie.
Value WhereLarger(Value winner, Value loser, Value gradient) {
  return Select(Less(loser, winner), gradient,
                Select(Equal(winner, loser), gradient * 0.5, ScalarLike(gradient, 0)));
}

// The gradient of operand `x`, at the result's shape.
Value Derive(Function function, const GradientRequest& request, int operand) {
  const Value g = request.gradient;
  const Value result = request.results[0];
  const Value x = request.operands[operand];
  const Value first = request.operands.front();
  const Value last = request.operands.back();
  const Value other = operand == 0 ? last : first;
  const Value zero = ScalarLike(g, 0);
  const Value one = ScalarLike(g, 1);
  // clang-format off
  switch (function) {
    case proto::FN_NEG: return -g;
    case proto::FN_ABS: return Select(Less(zero, x), g, Select(Less(x, zero), -g, zero));
    case proto::FN_SQRT: return g * 0.5 / result;
    case proto::FN_EXP: return g * result;
    case proto::FN_EXPM1: return g * (result + one);
    case proto::FN_LOG: return g / x;
    case proto::FN_LOG1P: return g / (x + one);
    case proto::FN_TANH: return g * (one - result * result);
    case proto::FN_SIGMOID: return g * result * (one - result);
    case proto::FN_ERF: return g * Exp(-(x * x)) * (2 * std::numbers::inv_sqrtpi);
    case proto::FN_SIN: return g * Cos(x);
    case proto::FN_COS: return -(g * Sin(x));
    case proto::FN_SUB: return operand == 0 ? g : -g;
    case proto::FN_MUL: return g * other;
    case proto::FN_DIV: return operand == 0 ? g / last : -(g * result / last);
    case proto::FN_POW:
      return operand == 0 ? Select(Equal(last, zero), zero, g * last * Pow(first, last - one))
                          : Select(Equal(first, zero), zero, g * result * Log(first));
    case proto::FN_REMAINDER:
      // The quotient is a whole number but for its rounding.
      return operand == 0 ? g : g * Floor((result - first) / last + 0.5);
    // As in PyTorch, a gradient has its value's type.
    case proto::FN_ROUND_TO_FLOAT16:
    case proto::FN_ROUND_TO_BFLOAT16: return Pointwise(function, {g}, g.dtype());
    case proto::FN_MAX: return WhereLarger(x, other, g);
    case proto::FN_MIN: return WhereLarger(other, x, g);
    case proto::FN_SELECT: return operand == 1 ? Select(first, g, zero) : Select(first, zero, g);
    default: return g;  // A sum, or a copy.
  }
  // clang-format on
}

Value SimplePower(Value base, double exponent) {
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == 0.5) return Sqrt(base);
  if (exponent == -0.5 || exponent == -1 || exponent == -2) {
    return ScalarLike(base, 1) / SimplePower(base, -exponent);
  }
  return {};
}

// What the function leaves unchanged or reduces to, before any broadcast.
Value ApplyIdentity(Function function, const std::vector<Value>& operands, DType dtype) {
  const Value first = operands.front();
  const Value last = operands.back();
  const std::optional<double> left = ScalarOf(first);
  const std::optional<double> right = ScalarOf(last);
  const double neutral = function == proto::FN_ADD || function == proto::FN_SUB ? 0 : 1;
  switch (function) {
    case proto::FN_CAST:
      return first.dtype() == dtype ? first : Value();
    case proto::FN_ADD:
    case proto::FN_MUL:
      if (left == neutral) return last;
      [[fallthrough]];
    case proto::FN_SUB:
    case proto::FN_DIV:
      return right == neutral ? first : Value();
    case proto::FN_ROUND_TO_FLOAT16:
    case proto::FN_ROUND_TO_BFLOAT16:
      return IsFunction(first, function) ? first : Value();
    case proto::FN_POW:
      return right ? SimplePower(first, *right) : Value();
    case proto::FN_SELECT:
      return left ? operands[*left != 0 ? 1 : 2] : Value();
    default:
      return {};
  }
}

class PointwiseOp : public OpWith<PointwiseFunction> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return FunctionName(function()); }

  FactorRule Factors(const OpTypes& types) const override {
    const size_t rank = types.results[0].shape.size();
    const std::string all = function() == proto::FN_INDEX ? std::string(rank, '_') : Letters(rank);
    std::vector<std::string> operands;
    for (const TensorType& type : types.operands) {
      operands.push_back(all.substr(rank - type.shape.size()));
    }
    return FactorRule::FromPatterns(types, operands, {all});
  }

  // Most operands and results stay in registers.

  Value Simplify(const std::vector<Value>& operands, const TensorType& result) const override {
    std::vector<Value> small(operands.size());
    std::ranges::transform(operands, small.begin(), WithoutBroadcast);
    return Broadcast(small != operands ? Pointwise(function(), small, result.dtype)
                                       : ApplyIdentity(function(), operands, result.dtype),
                     result.shape);
  }

  Value Gradient(const GradientRequest& request, int operand) const override {
    if (function() == proto::FN_FLOOR) return {};
    return SumTo(Derive(function(), request, operand), request.operands[operand].shape());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    Array& result = results[0];
    std::vector<std::vector<int64_t>> positions;
    for (const Array* operand : operands) {
      positions.push_back(Strided::Dense(operand->type).BroadcastTo(result.type.shape).Positions());
    }
    for (int64_t i = 0; i < result.size(); ++i) {
      std::array<double, 3> at = {static_cast<double>(i)};
      for (size_t k = 0; k < operands.size(); ++k) at[k] = (*operands[k])[positions[k][i]];
      result[i] = ApplyFunction(function(), result.type.dtype, at[0], at[1], at[2]);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& /*emitter*/) const override {
    CheckFailed("pointwise ops to be fused", __FILE__, __LINE__);
  }

 private:
  Function function() const { return attributes().function; }
};

Value Unary(Function function, Value x) { return Pointwise(function, {x}, x.dtype()); }
Value Binary(Function function, Value a, Value b) { return Pointwise(function, {a, b}, a.dtype()); }

Value AppendAsGiven(Module& module, Function function, std::vector<int> operands,
                    const TensorType& type) {
  return module.Handle(
      module.AppendOnce(PointwiseOpOf(function), std::move(operands), {type}).results[0]);
}

}  // namespace

double ApplyFunction(Function function, DType dtype, double x, double y, double z) {
  // clang-format off
  switch (function) {
    case proto::FN_NEG: return -x;
    case proto::FN_ABS: return std::abs(x);
    case proto::FN_SQRT: return std::sqrt(x);
    case proto::FN_EXP: return std::exp(x);
    case proto::FN_EXPM1: return std::expm1(x);
    case proto::FN_LOG: return std::log(x);
    case proto::FN_LOG1P: return std::log1p(x);
    case proto::FN_FLOOR: return std::floor(x);
    case proto::FN_TANH: return std::tanh(x);
    case proto::FN_SIGMOID: return 1 / (1 + std::exp(-x));
    case proto::FN_ERF: return std::erf(x);
    case proto::FN_SIN: return std::sin(x);
    case proto::FN_COS: return std::cos(x);
    case proto::FN_ADD: return x + y;
    case proto::FN_SUB: return x - y;
    case proto::FN_MUL: return x * y;
    case proto::FN_DIV: return dtype == DType::kInt64 && y == 0 ? 0 : CastTo(dtype, x / y);
    case proto::FN_POW: return std::pow(x, y);
    case proto::FN_REMAINDER: return std::fmod(x, y);
    case proto::FN_BIT_AND: return static_cast<double>(SaturateToInt64(x) & SaturateToInt64(y));
    case proto::FN_ROUND_TO_FLOAT16: return RoundToFloat16(static_cast<float>(x));
    case proto::FN_ROUND_TO_BFLOAT16: return static_cast<float>(BFloat16(static_cast<float>(x)));
    case proto::FN_MAX: return std::isnan(y) ? y : std::max(x, y);
    case proto::FN_MIN: return std::isnan(y) ? y : std::min(x, y);
    case proto::FN_EQUAL: return x == y ? 1 : 0;
    case proto::FN_LESS: return x < y ? 1 : 0;
    case proto::FN_LESS_EQUAL: return x <= y ? 1 : 0;
    case proto::FN_SELECT: return x != 0 ? y : z;
    case proto::FN_RANDOM_NORMAL: return RandomNormalAt(SaturateToInt64(x), SaturateToInt64(y));
    case proto::FN_RANDOM_UNIFORM: return RandomUniformAt(SaturateToInt64(x), SaturateToInt64(y));
    default: return CastTo(dtype, x);
  }
  // clang-format on
}

std::shared_ptr<const Op> PointwiseOpOf(Function function) {
  return std::make_shared<PointwiseOp>(PointwiseFunction{function});
}

Value Pointwise(Function function, const std::vector<Value>& operands, DType result) {
  std::vector<DType> types;
  std::optional<Shape> shape = Shape();
  for (Value operand : operands) {
    types.push_back(operand.dtype());
    shape = BroadcastShapes(*shape, operand.shape());
    if (!shape) return Refuse(FunctionName(function), operands, "the shapes do not broadcast");
  }
  if (!FunctionAccepts(function, types, result)) {
    return Refuse(FunctionName(function), operands, "it does not take these types");
  }
  return Emit<PointwiseOp>(PointwiseFunction{function}, operands, {result, *shape});
}

Value Iota(Module& module, const Shape& shape) {
  if (const absl::Status status = CheckShape(shape); !status.ok()) {
    return module.Fail(status.message());
  }
  return AppendAsGiven(module, proto::FN_INDEX, {}, {DType::kInt64, shape});
}

Value CopyOf(Value x) {
  return AppendAsGiven(Module::Of(x), proto::FN_CAST, {Module::IdOf(x)}, x.type());
}

bool IsFunction(Value value, Function function) {
  const auto* pointwise = Match<PointwiseFunction>(value);
  return pointwise != nullptr && pointwise->function == function;
}

Value operator+(Value a, Value b) { return Binary(proto::FN_ADD, a, b); }
Value operator-(Value a, Value b) { return Binary(proto::FN_SUB, a, b); }
Value operator*(Value a, Value b) { return Binary(proto::FN_MUL, a, b); }
Value operator/(Value a, Value b) { return Binary(proto::FN_DIV, a, b); }
Value operator+(Value a, double b) { return a + ScalarLike(a, b); }
Value operator*(Value a, double b) { return a * ScalarLike(a, b); }
Value operator-(Value x) { return Unary(proto::FN_NEG, x); }
Value Abs(Value x) { return Unary(proto::FN_ABS, x); }
Value Sqrt(Value x) { return Unary(proto::FN_SQRT, x); }
Value Exp(Value x) { return Unary(proto::FN_EXP, x); }
Value Log(Value x) { return Unary(proto::FN_LOG, x); }
Value Tanh(Value x) { return Unary(proto::FN_TANH, x); }
Value Sigmoid(Value x) { return Unary(proto::FN_SIGMOID, x); }
Value Erf(Value x) { return Unary(proto::FN_ERF, x); }
Value Sin(Value x) { return Unary(proto::FN_SIN, x); }
Value Cos(Value x) { return Unary(proto::FN_COS, x); }
Value Pow(Value base, Value exponent) { return Binary(proto::FN_POW, base, exponent); }
Value Maximum(Value a, Value b) { return Binary(proto::FN_MAX, a, b); }
Value Minimum(Value a, Value b) { return Binary(proto::FN_MIN, a, b); }
Value Equal(Value a, Value b) { return Pointwise(proto::FN_EQUAL, {a, b}, DType::kBool); }
Value Less(Value a, Value b) { return Pointwise(proto::FN_LESS, {a, b}, DType::kBool); }
Value LessEqual(Value a, Value b) { return Pointwise(proto::FN_LESS_EQUAL, {a, b}, DType::kBool); }
Value Cast(Value x, DType dtype) { return Pointwise(proto::FN_CAST, {x}, ComputeType(dtype)); }
Value Not(Value x) { return Equal(x, ScalarLike(x, 0)); }
Value Floor(Value x) { return IsFloat(x.dtype()) ? Unary(proto::FN_FLOOR, x) : x; }
Value IsNan(Value x) { return Not(Equal(x, x)); }

Value Select(Value condition, Value if_true, Value if_false) {
  return Pointwise(proto::FN_SELECT, {condition, if_true, if_false}, if_true.dtype());
}

Value Relu(Value x) { return Select(LessEqual(x, ScalarLike(x, 0)), ScalarLike(x, 0), x); }
Value Silu(Value x) { return x * Sigmoid(x); }
Value Gelu(Value x) { return x * (Erf(x * (1 / std::numbers::sqrt2)) * 0.5 + 0.5); }

Value GeluTanh(Value x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  const double slope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * Sigmoid(x * (x * x * (0.044715 * slope) + slope));
}

}  // namespace pipeshard
