// Reductions, running sums and softmax.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard::onnx {
namespace {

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
            const absl::string_view call = node.call().name();
            const bool picks_one =
                (call == "max" || call == "min") && node.call().overload() == "dim";
            return KeepOrDrop(
                node,
                picks_one && axes.size() == 1 ? FirstExtreme(x, reduce, axes[0]) : reduce(x, axes),
                axes);
          }};
}

OpEntry Locating(Reducer extreme) {
  return {1, 1, [=](OnnxNode& node) -> Translated {
            ASSIGN_OR_RETURN(const int axis, node.Axis(0));
            node.Declare(DType::kInt64);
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

Translated TranslateTopK(OnnxNode& node) {
  const Value x = node.Input(0);
  ASSIGN_OR_RETURN(const double count, node.KnownScalar(1, static_cast<double>(node.Int("k", 0))));
  ASSIGN_OR_RETURN(const int axis, node.Axis(-1));
  node.Int("sorted", 1);  // A sorted result suits both.
  const auto [values, places] =
      SortAlong(x, axis, SaturateToInt64(count), node.Int("largest", 1) != 0);
  node.AddOutput(places);
  return values;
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

OpTable ReductionOps() {
  return {
      {"ReduceSum", Reducing(Total)},
      {"ReduceMean", Reducing(Mean)},
      {"ReduceMax", Reducing(Largest)},
      {"ReduceMin", Reducing(Smallest)},
      {"ReduceProd", Reducing(ProductOver)},
      {"ReduceL1", Reducing([](Value x, const AxisList& axes) { return Total(Abs(x), axes); })},
      {"ReduceL2", Reducing(Length)},
      {"ReduceSumSquare",
       Reducing([](Value x, const AxisList& axes) { return Total(x * x, axes); })},
      {"ReduceLogSum", Reducing([](Value x, const AxisList& axes) { return Log(Sum(x, axes)); })},
      {"ReduceLogSumExp", Reducing(LogSumExp)},
      {"ArgMax", Locating(Largest)},
      {"ArgMin", Locating(Smallest)},
      {"CumSum", {2, 2, TranslateCumSum}},
      {"TopK", {1, 2, TranslateTopK}},
      {"LpNormalization", {1, 1, TranslateLpNormalization}},
      {"Hardmax", AlongAxis(Hardmax)},
      {"Softmax", AlongAxis(Softmax)},
      {"LogSoftmax", AlongAxis(LogSoftmax)},
  };
}

}  // namespace pipeshard::onnx
