// Ops that write at indices.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/scatter.h"

namespace pipeshard::onnx {
namespace {

Translated TranslateOneHot(OnnxNode& node) {
  Shape shape = node.Input(0).shape();
  ASSIGN_OR_RETURN(const int axis, CheckAxis(node.Int("axis", -1), node.Input(0).rank() + 1));
  ASSIGN_OR_RETURN(const double depth, node.KnownScalar(1, 0));
  shape.insert(shape.begin() + axis, 1);
  const Value indices = CheckedIndices(Reshape(Cast(node.Input(0), DType::kInt64), shape),
                                       SaturateToInt64(depth), WrapsIndices(node));
  node.Declare(node.DeclaredType(2));
  const Value values = Reshape(node.Input(2), {2});
  RETURN_IF_ERROR(node.module().status());
  return Select(IsAt(indices, axis, SaturateToInt64(depth)), Slice(values, 0, 1, 2),
                Slice(values, 0, 0, 1));
}

absl::StatusOr<Combining> CombiningOf(OnnxNode& node) {
  const std::vector<std::string> names = {"none", "add", "mul", "max", "min"};
  ASSIGN_OR_RETURN(const std::string name, node.OneOf("reduction", names));
  return static_cast<Combining>(std::ranges::find(names, name) - names.begin());
}

Translated TranslateScatterElements(OnnxNode& node) {
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  ASSIGN_OR_RETURN(const Combining combining, CombiningOf(node));
  if (node.call().name() == "scatter_reduce" && node.call().Argument(4, "reduce") == "mean") {
    return InvalidArgument("the export has lost the mean of aten.scatter_reduce; divide one ",
                           "scatter_add by another of ones");
  }
  return ScatterElements(node.Input(0), node.Input(1), node.Input(2),
                         {axis, combining, WrapsIndices(node)});
}

// Whether the coordinates, in order, are those of a box with these sizes.
bool FormsBox(const Array& coordinates, const Shape& sizes) {
  const int64_t rank = std::ssize(sizes);
  for (int64_t first = 0; first < coordinates.size(); first += rank) {
    int64_t rest = first / rank;
    for (int64_t axis = rank - 1; axis >= 0; --axis) {
      const auto offset = static_cast<double>(rest % sizes[axis]);
      if (coordinates[first + axis] != coordinates[axis] + offset) return false;
      rest /= sizes[axis];
    }
  }
  return true;
}

// x with `box` in place of what lies at `corner`, which has an entry for each axis from `axis` on.
Value Pasted(Value x, Value box, absl::Span<const double> corner, int axis) {
  if (corner.empty()) return box;
  int64_t begin = std::clamp(SaturateToInt64(corner[0]), -kMaxElements, kMaxElements);
  if (begin < 0) begin += x.dim(axis);
  const int64_t end = begin + box.dim(axis);
  const Value inside = Pasted(Slice(x, axis, begin, end), box, corner.subspan(1), axis + 1);
  return WithSlice(x, inside, axis, begin);
}

Translated TranslateScatterND(OnnxNode& node) {
  const Value x = node.Input(0);
  const Value indices = node.Input(1);
  const Value updates = node.Input(2);
  ASSIGN_OR_RETURN(const Combining combining, CombiningOf(node));
  const int rank = indices.rank() - 1;
  const int64_t indexed = rank < 0 ? 0 : indices.dim(-1);
  const Shape lookups = Dims(indices, 0, rank);
  if (indexed < 1 || indexed > x.rank() || indices.dtype() != DType::kInt64 ||
      updates.shape() != Joined(lookups, Dims(x, static_cast<int>(indexed), x.rank()))) {
    return InvalidArgument("the updates ", updates.type().ToString(), " do not fit the indices");
  }
  if (NumElements(lookups) == 0) return x;
  // Exporters write an assignment to a slice this way.
  const absl::StatusOr<Array> known = node.Known(1);
  if (combining == Combining::kReplace && indexed == rank && known.ok() &&
      FormsBox(*known, lookups))
    return Pasted(x, updates, absl::MakeConstSpan(known->values).first(indexed), 0);
  std::vector<Value> coordinates(indexed);
  for (int64_t i = 0; i < indexed; ++i)
    coordinates[i] = Reshape(Slice(indices, -1, i, i + 1), lookups);
  return ScatterAt(x, coordinates, updates, /*shared=*/0, combining);
}

}  // namespace

OpTable ScatterOps() {
  return {
      {"OneHot", {3, 3, TranslateOneHot, 1}},
      {"ScatterElements", {3, 3, TranslateScatterElements}},
      {"ScatterND", {3, 3, TranslateScatterND}},
  };
}

}  // namespace pipeshard::onnx
