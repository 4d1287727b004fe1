#include "pipeshard/compiler/layers/formulas.h"

#include <cmath>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// Combines halves until one element is left. It needs no kernel, and is exact for integers.
Value ByHalves(Value x, const AxisList& axes, Value (*combine)(Value, Value)) {
  for (int axis : axes) {
    if (x.dim(axis) == 0) return Module::Of(x).Fail("it cannot reduce an empty axis");
    while (x.dim(axis) > 1) {
      const int64_t half = x.dim(axis) / 2;
      const Value pairs = combine(Slice(x, axis, 0, half), Slice(x, axis, half, 2 * half));
      x = Concat({pairs, Slice(x, axis, 2 * half, x.dim(axis))}, axis);
    }
  }
  return x;
}

bool HoldsFloats(Value x) { return x.dtype() == DType::kFloat32; }

// Whether the two have opposite signs.
Value AreOpposed(Value remainder, Value divisor) { return IsNegative(remainder * Sign(divisor)); }

Value PowerOfTwo(Value exponent) {
  Array powers(TensorType{DType::kInt64, {63}});
  for (int64_t i = 0; i < powers.size(); ++i) powers[i] = std::exp2(static_cast<double>(i));
  return Take(AddConstant(Module::Of(exponent), powers), exponent, 0, /*wrap_negative=*/false);
}

}  // namespace

Value IsPositive(Value x) { return Less(ScalarLike(x, 0), x); }
Value IsNegative(Value x) { return Less(x, ScalarLike(x, 0)); }
Value Log1p(Value x) { return Pointwise(proto::FN_LOG1P, {x}, x.dtype()); }
Value Expm1(Value x) { return Pointwise(proto::FN_EXPM1, {x}, x.dtype()); }

// The floor gives it a gradient of zeros, where comparisons alone would give it none.
Value Sign(Value x) {
  return Select(IsPositive(x), ScalarLike(x, 1),
                Select(IsNegative(x), ScalarLike(x, -1), Floor(x)));
}

Value Softplus(Value x) { return Maximum(x, ScalarLike(x, 0)) + Log1p(Exp(-Abs(x))); }
Value LogSigmoid(Value x) { return -Softplus(-x); }

Value LogSoftmax(Value x) {
  const Value shifted = x - Largest(Detach(x), {-1});
  return shifted - Log(Sum(Exp(shifted), {-1}));
}

Value LogAddExp(Value a, Value b) {
  const Value distance =
      Select(Equal(a, b), ScalarLike(a, 0), Abs(a - b));  // Both may be infinite.
  return Maximum(a, b) + Log1p(Exp(-distance));
}

Value Reciprocal(Value x) { return ScalarLike(x, 1) / x; }

Value Round(Value x) {
  const Value below = Floor(x);
  const Value half = ScalarLike(x, 0.5);
  const Value is_odd = Less(Floor(below * 0.5) * 2, below);
  const Value goes_up = Select(is_odd, LessEqual(half, x - below), Less(half, x - below));
  return below + Cast(goes_up, x.dtype());
}

Value Sinh(Value x) { return (Expm1(x) - Expm1(-x)) * 0.5; }
Value Atanh(Value x) { return (Log1p(x) - Log1p(-x)) * 0.5; }

Value SixthOfRelu6(Value x) {
  return Saturate(x + 3, ScalarLike(x, 0), ScalarLike(x, 6)) / ScalarLike(x, 6);
}

Value Leaky(Value x, Value slope) { return Select(IsPositive(x), x, x * slope); }

Value Elu(Value x, double alpha) {
  // The side that is not chosen must not overflow, or its zero gradient would turn into NaN.
  const Value negative = Select(IsPositive(x), ScalarLike(x, 0), x);
  return Select(IsPositive(x), x, Expm1(negative) * alpha);
}

Value SafeSqrt(Value x) {
  return Select(Not(x), ScalarLike(x, 0), Sqrt(Select(Not(x), ScalarLike(x, 1), x)));
}

Value XLogY(Value x, Value y) {
  const Value is_void = Minimum(Not(x), LessEqual(y, ScalarLike(y, 0)));
  return x * Log(Select(is_void, ScalarLike(y, 1), y));
}

Value IntegerPower(Value base, double exponent) {
  if (!(exponent >= 0 && exponent < 64) || exponent != std::floor(exponent)) {
    return Module::Of(base).Fail("an integer's exponent must be a whole number from 0 to 63");
  }
  Value power = Broadcast(ScalarLike(base, 1), base.shape());
  for (int i = 0; i < static_cast<int>(exponent); ++i) power = power * base;
  return power;
}

Value WithPaddingRow(Value rows, Value indices, double padding) {
  Shape shape = indices.shape();
  shape.push_back(1);
  return Select(Reshape(Equal(indices, ScalarLike(indices, padding)), shape), Detach(rows), rows);
}

Value RoundTo(Value x, DType dtype) {
  if (dtype == DType::kFloat16) return Pointwise(proto::FN_ROUND_TO_FLOAT16, {x}, x.dtype());
  if (dtype == DType::kBFloat16) return Pointwise(proto::FN_ROUND_TO_BFLOAT16, {x}, x.dtype());
  return x;
}

Value Clamp(Value x, Value low, Value high) {
  if (low.valid()) x = Select(Less(x, low), low, x);
  return high.valid() ? Select(Less(high, x), high, x) : x;
}

Value Saturate(Value x, Value low, Value high) {
  return Select(LessEqual(x, low), low, Select(LessEqual(high, x), high, x));
}

Value Remainder(Value a, Value b) {
  return IsFloat(a.dtype()) ? Pointwise(proto::FN_REMAINDER, {a, b}, a.dtype()) : a - a / b * b;
}

Value Modulo(Value a, Value b) {
  const Value remainder = Remainder(a, b);
  return Select(AreOpposed(remainder, b), remainder + b, remainder);
}

Value FloorDivide(Value a, Value b) {
  const Value remainder = Remainder(a, b);
  const Value whole = (a - remainder) / b - Cast(AreOpposed(remainder, b), a.dtype());
  if (!IsFloat(a.dtype())) return whole;
  return Floor(Select(Not(b), a / b, whole + 0.5));
}

Value BitAnd(Value a, Value b) {
  if (a.dtype() == DType::kBool) return Minimum(a, b);
  if (a.dtype() != DType::kInt64) return Module::Of(a).Fail("it takes integers or bools");
  return Pointwise(proto::FN_BIT_AND, {a, b}, DType::kInt64);
}

Value BitOr(Value a, Value b) {
  return a.dtype() == DType::kBool ? Maximum(a, b) : a - BitAnd(a, b) + b;
}

Value BitXor(Value a, Value b) {
  return a.dtype() == DType::kBool ? Not(Equal(a, b)) : BitOr(a, b) - BitAnd(a, b);
}

Value BitNot(Value x) { return x.dtype() == DType::kBool ? Not(x) : -x + -1; }
Value ShiftLeft(Value x, Value bits) { return x * PowerOfTwo(bits); }
Value ShiftRight(Value x, Value bits) { return FloorDivide(x, PowerOfTwo(bits)); }

Value WrapTo(Value x, DType dtype) {
  if (ComputeType(dtype) != DType::kInt64 || dtype == DType::kInt64) return x;
  const double count = std::exp2(static_cast<double>(8 * SizeOf(dtype)));
  const bool is_signed = dtype == DType::kInt8 || dtype == DType::kInt16 || dtype == DType::kInt32;
  const Value rest = Modulo(x, ScalarLike(x, count));
  return is_signed ? Select(Less(rest, ScalarLike(x, count / 2)), rest, rest + -count) : rest;
}

Shape Dims(Value x, int begin, int end) {
  Shape shape;
  for (int axis = begin; axis < end; ++axis) shape.push_back(x.dim(axis));
  return shape;
}

int64_t SizeOfDims(Value x, int begin, int end) { return NumElements(Dims(x, begin, end)); }

Value Positions(Module& module, int64_t count, int axis, int rank) {
  Shape shape(rank, 1);
  shape[axis] = count;
  return Reshape(Iota(module, {count}), shape);
}

Value CheckedIndices(Value indices, int64_t size, bool wrap_negative) {
  if (!indices.valid()) return {};
  return Take(Iota(Module::Of(indices), {size}), indices, 0, wrap_negative);
}

Value Total(Value x, const AxisList& axes) {
  return HoldsFloats(x) ? Sum(x, axes) : ByHalves(x, axes, pipeshard::operator+);
}

Value Largest(Value x, const AxisList& axes) {
  return HoldsFloats(x) ? Reduce(x, proto::Reduce::MAX, axes) : ByHalves(x, axes, Maximum);
}

Value Smallest(Value x, const AxisList& axes) {
  return HoldsFloats(x) ? -Largest(-x, axes) : ByHalves(x, axes, Minimum);
}

Value ProductOver(Value x, const AxisList& axes) { return ByHalves(x, axes, pipeshard::operator*); }

Value Length(Value x, const AxisList& axes) { return SafeSqrt(Total(x * x, axes)); }

Value LogSumExp(Value x, const AxisList& axes) {
  const Value largest = Largest(Detach(x), axes);
  const Value is_finite = Not(IsNan(largest - largest));
  const Value shift = Select(is_finite, largest, ScalarLike(x, 0));
  return Log(Sum(Exp(x - shift), axes)) + shift;
}

Value FirstExtreme(Value x, Reducer extreme, int axis) {
  if (!IsFloat(x.dtype())) return extreme(x, {axis});
  const Value positions = Positions(Module::Of(x), x.dim(axis), axis, x.rank());
  const Value is_first = Equal(positions, Locate(x, extreme, axis, /*last=*/false));
  return Sum(Select(is_first, x, ScalarLike(x, 0)), {axis});
}

Value Locate(Value x, Reducer extreme, int axis, bool last) {
  const Value positions = Positions(Module::Of(x), x.dim(axis), axis, x.rank());
  const Value loser = ScalarLike(positions, last ? 0 : static_cast<double>(x.dim(axis)));
  const Value wins = Maximum(Equal(x, extreme(x, {axis})), IsNan(x));
  return (last ? Largest : Smallest)(Select(wins, positions, loser), {axis});
}

}  // namespace pipeshard
