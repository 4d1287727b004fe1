// Reductions, running sums and softmax.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/onnx/node.h"

namespace pipeshard::onnx {
namespace {

using AxisList = std::vector<int>;
using Reducer = Value (*)(Value, const AxisList&);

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

Value Total(Value x, const AxisList& axes) {
  return HoldsFloats(x) ? Sum(x, axes) : ByHalves(x, axes, pipeshard::operator+);
}

Value Largest(Value x, const AxisList& axes) {
  return HoldsFloats(x) ? Reduce(x, proto::Reduce::MAX, axes) : ByHalves(x, axes, Maximum);
}

Value Smallest(Value x, const AxisList& axes) {
  return HoldsFloats(x) ? -Largest(-x, axes) : ByHalves(x, axes, Minimum);
}

Value Length(Value x, const AxisList& axes) {
  // As in PyTorch, a vector of zeros gets a gradient of zero and not NaN.
  const Value squares = Total(x * x, axes);
  const Value is_zero = Not(squares);
  return Select(is_zero, ScalarLike(x, 0), Sqrt(Select(is_zero, ScalarLike(x, 1), squares)));
}

Value LogSumExp(Value x, const AxisList& axes) {
  const Value largest = Largest(x, axes);
  const Value is_finite = Not(IsNan(largest - largest));
  const Value shift = Select(is_finite, largest, ScalarLike(x, 0));
  return Log(Sum(Exp(x - shift), axes)) + shift;
}

Value KeepOrDrop(OnnxNode& node, Value reduced, const AxisList& axes) {
  if (node.Int("keepdims", 1) != 0) return reduced;
  Shape shape;
  for (int axis = 0; axis < reduced.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(reduced.dim(axis));
  }
  return Reshape(reduced, shape);
}

OpEntry Reducing(Reducer reduce) {
  return {1, 2, [=](OnnxNode& node) -> Translated {
            const Value x = node.Input(0);
            ASSIGN_OR_RETURN(const std::vector<int64_t> given, node.KnownInts(1, "axes"));
            ASSIGN_OR_RETURN(AxisList axes, CheckAxes(given, x.rank()));
            if (node.Int("noop_with_empty_axes", 0) == 0 && axes.empty()) axes = Axes(x.rank());
            return KeepOrDrop(node, reduce(x, axes), axes);
          }};
}

// The position of the first or the last extreme.
Value Locate(Value x, Reducer extreme, int axis, bool last) {
  const Value positions = Positions(Module::Of(x), x.dim(axis), axis, x.rank());
  const Value loser = ScalarLike(positions, last ? 0 : static_cast<double>(x.dim(axis)));
  const Value wins = Maximum(Equal(x, extreme(x, {axis})), IsNan(x));
  return (last ? Largest : Smallest)(Select(wins, positions, loser), {axis});
}

OpEntry Locating(Reducer extreme) {
  return {1, 1, [=](OnnxNode& node) -> Translated {
            ASSIGN_OR_RETURN(const int axis, node.Axis(0));
            const bool last = node.Int("select_last_index", 0) != 0;
            return KeepOrDrop(node, Locate(node.Input(0), extreme, axis, last), {axis});
          }};
}

Translated TranslateCumSum(OnnxNode& node) {
  const Value x = node.Input(0);
  ASSIGN_OR_RETURN(const double given, node.KnownScalar(1, 0));
  ASSIGN_OR_RETURN(const int axis, CheckAxis(SaturateToInt64(given), x.rank()));
  const bool reverse = node.Int("reverse", 0) != 0;
  const Value sums = CumSum(x, axis, reverse);
  if (node.Int("exclusive", 0) == 0) return sums;
  const int64_t shift = reverse ? 1 : 0;
  return Slice(Pad(sums, axis, 1 - shift, shift), axis, shift, shift + x.dim(axis));
}

// Applies a function of the last axis along the node's axis.
OpEntry AlongAxis(Value (*function)(Value)) {
  return {1, 1, [=](OnnxNode& node) -> Translated {
            const Value x = node.Input(0);
            const bool spans_later_axes = node.opset() < 13;
            ASSIGN_OR_RETURN(const int axis, node.Axis(spans_later_axes ? 1 : -1));
            if (!spans_later_axes) return SwapAxes(function(SwapAxes(x, axis, -1)), axis, -1);
            Shape rows = Dims(x, 0, axis);
            rows.push_back(SizeOfDims(x, axis, x.rank()));
            return Reshape(function(Reshape(x, rows)), x.shape());
          }};
}

Value Hardmax(Value x) {
  const int last = x.rank() - 1;
  const Value positions = Positions(Module::Of(x), x.dim(last), last, x.rank());
  return Cast(Equal(positions, Locate(x, Largest, last, /*last=*/false)), x.dtype());
}

Translated TranslateLpNormalization(OnnxNode& node) {
  const Value x = node.Input(0);
  ASSIGN_OR_RETURN(const int axis, node.Axis(-1));
  const int64_t order = node.Int("p", 2);
  if (order != 1 && order != 2) return InvalidArgument("its p must be 1 or 2");
  const Value length = order == 1 ? Total(Abs(x), {axis}) : Length(x, {axis});
  return x / Select(Not(length), ScalarLike(x, 1), length);
}

}  // namespace

Value LogSoftmax(Value x) {
  const Value shifted = x - Largest(x, {-1});
  return shifted - Log(Sum(Exp(shifted), {-1}));
}

OpTable ReductionOps() {
  return {
      {"ReduceSum", Reducing(Total)},
      {"ReduceMean", Reducing(Mean)},
      {"ReduceMax", Reducing(Largest)},
      {"ReduceMin", Reducing(Smallest)},
      {"ReduceProd", Reducing([](Value x, const AxisList& axes) {
         return ByHalves(x, axes, pipeshard::operator*);
       })},
      {"ReduceL1", Reducing([](Value x, const AxisList& axes) { return Total(Abs(x), axes); })},
      {"ReduceL2", Reducing(Length)},
      {"ReduceSumSquare",
       Reducing([](Value x, const AxisList& axes) { return Total(x * x, axes); })},
      {"ReduceLogSum", Reducing([](Value x, const AxisList& axes) { return Log(Sum(x, axes)); })},
      {"ReduceLogSumExp", Reducing(LogSumExp)},
      {"ArgMax", Locating(Largest)},
      {"ArgMin", Locating(Smallest)},
      {"CumSum", {2, 2, TranslateCumSum}},
      {"LpNormalization", {1, 1, TranslateLpNormalization}},
      {"Hardmax", AlongAxis(Hardmax)},
      {"Softmax", AlongAxis(Softmax)},
      {"LogSoftmax", AlongAxis(LogSoftmax)},
  };
}

}  // namespace pipeshard::onnx
