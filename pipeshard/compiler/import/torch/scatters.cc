// Ops that write at indices or under a mask.
#include <algorithm>

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/scatter.h"

namespace pipeshard::aten {
namespace {

using enum Combining;

Value PutUnderMask(Value x, Value mask, int axis, Value values, bool adds) {
  const int later = x.rank() - axis - mask.rank();
  if (SizeOfDims(values, 0, values.rank() - later) != 1) {
    return Module::Of(x).Fail("under a mask it takes one value for all places; use torch.where");
  }
  values = Reshape(values, Dims(values, std::max(values.rank() - later, 0), values.rank()));
  return Select(Reshape(mask, Joined(mask.shape(), Shape(later, 1))), adds ? x + values : values,
                x);
}

// The values have the shape that indexing would give.
Value PutAtIndices(Value x, std::vector<Value> coordinates, Value values, Combining combining) {
  std::vector<int> order = Axes(x.rank());
  const auto is_indexed = [&](int axis) {
    return axis < std::ssize(coordinates) && coordinates[axis].valid();
  };
  std::stable_partition(order.begin(), order.end(), is_indexed);
  std::erase(coordinates, Value());
  const int count = static_cast<int>(coordinates.size());
  const bool are_neighbours = order[count - 1] - order[0] == count - 1;
  const int outer = are_neighbours ? order[0] : 0;
  if (are_neighbours) order = Axes(x.rank());
  x = Transpose(x, order);
  Shape lookups;
  for (const Value coordinate : coordinates)
    lookups = BroadcastShapes(lookups, coordinate.shape()).value();
  lookups = Joined(Dims(x, 0, outer), lookups);
  for (Value& coordinate : coordinates) coordinate = Broadcast(coordinate, lookups);
  const Shape shape = Joined(lookups, Dims(x, outer + count, x.rank()));
  const int spare = std::max(values.rank() - static_cast<int>(shape.size()), 0);
  const Value updates = Broadcast(Reshape(values, Dims(values, spare, values.rank())), shape);
  return Transpose(ScatterAt(x, coordinates, updates, outer, combining), InversePermutation(order));
}

Value TranslateIndexPut(Translation& call) {
  const Value x = call.Self();
  const std::vector<Value> indices = call.Tensors("indices");
  const Value values = call.As("values", call.dtype());
  const bool adds = call.Flag("accumulate");
  const auto mask = std::ranges::find_if(
      indices, [](Value index) { return index.valid() && index.dtype() == DType::kBool; });
  if (mask == indices.end()) return PutAtIndices(x, indices, values, adds ? kAdd : kReplace);
  if (std::ranges::count_if(indices, &Value::valid) != 1)
    return call.module().Fail("it takes a mask only as its one index; use torch.where");
  return PutUnderMask(x, *mask, static_cast<int>(mask - indices.begin()), values, adds);
}

Value ScatterWith(Translation& call, Value x, Value indices, Value updates) {
  const std::map<std::string, Combining> combinings = {
      {"", kReplace},      {"add", kAdd},  {"sum", kAdd},  {"mean", kAdd},
      {"prod", kMultiply}, {"amax", kMax}, {"amin", kMin}, {"multiply", kMultiply}};
  const std::string name = call.Text("reduce", call.op() == "scatter_add" ? "add" : "");
  if (!combinings.contains(name)) return call.module().Fail("it cannot reduce by '", name, "'");
  const Scattering options = {.axis = call.Axis("dim", x.rank()),
                              .combining = combinings.at(name),
                              .includes_self = call.Number("include_self", 1) != 0};
  return name == "mean" ? ScatterMean(x, indices, updates, options)
                        : ScatterElements(x, indices, updates, options);
}

Value TranslateScatter(Translation& call) {
  const Value x = WithRank(call.Self(), 1);
  const Value indices = WithRank(call.Tensor("index"), 1);
  Value updates = WithRank(call.As(call.Has("src") ? "src" : "value", call.dtype()), x.rank());
  if (NumElements(indices.shape()) == 0) return ScatterWith(call, x, indices, updates);
  for (int axis = 0; axis < x.rank() && call.Has("src"); ++axis)
    updates = Slice(updates, axis, 0, indices.dim(axis));
  return ScatterWith(call, x, indices, Broadcast(updates, indices.shape()));
}

Value TranslateIndexReduce(Translation& call) {
  const Value x = WithRank(call.Self(), 1);
  const Value updates = WithRank(call.Tensor("source"), 1);
  Shape along(x.rank() - call.Axis("dim", x.rank()), 1);
  along[0] = NumElements(call.Tensor("index").shape());
  return ScatterWith(call, x, Broadcast(Reshape(call.Tensor("index"), along), updates.shape()),
                     updates);
}

// The nth place under the mask takes the source's nth value. A mask that is the same along the last
// axis, as where an image's features replace tokens, moves whole rows.
Value TranslateMaskedScatter(Translation& call) {
  const Value x = WithRank(call.Self(), 1);
  const Value mask = WithRank(call.Tensor("mask"), x.rank());
  const Value source = call.Tensor("source");
  if (NumElements(source.shape()) == 0 || NumElements(x.shape()) == 0) return call.Self();
  const bool moves_rows = mask.dim(-1) == 1 && NumElements(source.shape()) % x.dim(-1) == 0;
  const int64_t width = moves_rows ? x.dim(-1) : 1;
  const Shape places = Dims(x, 0, x.rank() - (moves_rows ? 1 : 0));
  const Value marks = Cast(
      Reshape(Broadcast(mask, Joined(places, Shape(moves_rows ? 1 : 0, 1))), {-1}), DType::kInt64);
  const Value numbers = Reshape((CumSum(marks, 0, /*reverse=*/false) - marks) * marks, places);
  const Value values = TakeAlong(Reshape(source, {-1, width}), numbers, 0, /*wrap_negative=*/false);
  return Select(mask, Reshape(values, x.shape()), x);
}

}  // namespace

OpTable ScatterOps() {
  return {
      {"index_put", TranslateIndexPut},       {"scatter", TranslateScatter},
      {"scatter_add", TranslateScatter},      {"scatter_reduce", TranslateScatter},
      {"index_reduce", TranslateIndexReduce}, {"masked_scatter", TranslateMaskedScatter},
  };
}

}  // namespace pipeshard::aten
