// Mathematics that the front ends share. Values and gradients are PyTorch's, also at ties
// and bounds, and nothing overflows on the way to a finite result.
#pragma once

#include <vector>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

Value IsPositive(Value x);
Value IsNegative(Value x);
Value Sign(Value x);
Value Log1p(Value x);
Value Expm1(Value x);
Value Softplus(Value x);
Value LogSigmoid(Value x);
Value LogSoftmax(Value x);  // Along the last axis.
Value LogAddExp(Value a, Value b);
Value Reciprocal(Value x);
Value Round(Value x);  // A tie goes to the even number.
Value Sinh(Value x);
Value Atanh(Value x);
Value SixthOfRelu6(Value x);  // Exactly 0 and 1 at the bounds, which a rounded sixth is not.
Value Leaky(Value x, Value slope);
Value Elu(Value x, double alpha);
Value SafeSqrt(Value x);  // Its gradient at 0 is 0, as that of a norm or a deviation is.
Value XLogY(Value x, Value y);
Value IntegerPower(Value base, double exponent);
// An embedding's `rows` for these indices, of which those of the padding pass back no gradient.
Value WithPaddingRow(Value rows, Value indices, double padding);

// With `low` or `high` left out, that side is open. At a bound the gradient passes.
Value Clamp(Value x, Value low, Value high);
// At a bound the gradient stops.
Value Saturate(Value x, Value low, Value high);

Value Remainder(Value a, Value b);  // With the sign of `a`, as in C.
Value Modulo(Value a, Value b);     // With the sign of `b`, as in Python.
Value FloorDivide(Value a, Value b);

// Of integers or bools.
Value BitAnd(Value a, Value b);
Value BitOr(Value a, Value b);
Value BitXor(Value a, Value b);
Value BitNot(Value x);
// By 0 to 62 bits. Any other count is an error when the job runs. To the right, the sign stays.
Value ShiftLeft(Value x, Value bits);
Value ShiftRight(Value x, Value bits);

// The floats, and the integers, that a narrower type would hold.
Value RoundTo(Value x, DType dtype);
Value WrapTo(Value x, DType dtype);

// The sizes of the axes from `begin` up to `end`, and their product.
Shape Dims(Value x, int begin, int end);
int64_t SizeOfDims(Value x, int begin, int end);
// 0, 1, 2 and so on along `axis`; the other axes have size 1.
Value Positions(Module& module, int64_t count, int axis, int rank);
// The same indices from 0 up to `size`. Any other is an error when the job runs.
Value CheckedIndices(Value indices, int64_t size, bool wrap_negative);

// Reductions of any type, which keep their axes.
using AxisList = std::vector<int>;
using Reducer = Value (*)(Value, const AxisList&);
Value Total(Value x, const AxisList& axes);
Value ProductOver(Value x, const AxisList& axes);
Value Largest(Value x, const AxisList& axes);
Value Smallest(Value x, const AxisList& axes);
Value Length(Value x, const AxisList& axes);
Value LogSumExp(Value x, const AxisList& axes);
// Of equal extremes, the first takes all of the gradient.
Value FirstExtreme(Value x, Reducer extreme, int axis);
// The position of the first or the last extreme.
Value Locate(Value x, Reducer extreme, int axis, bool last);

}  // namespace pipeshard
