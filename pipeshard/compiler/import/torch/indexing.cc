// Ops that join, repeat, pad, sort and look up.
#include <algorithm>

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard::aten {
namespace {

// An empty tensor of one axis may stand beside any others.
Value TranslateCat(Translation& call) {
  const int axis = call.Axis("dim", static_cast<int>(call.shape().size()));
  std::vector<Value> parts;
  for (Value part : call.Tensors("tensors")) {
    if (NumElements(part.shape()) == 0) continue;
    if (call.op() == "stack") {
      part = Reshape(part, Joined(Dims(part, 0, axis), {1}, Dims(part, axis, part.rank())));
    }
    parts.push_back(Cast(part, call.dtype()));
  }
  return parts.empty() ? Zeros(call.module(), {call.dtype(), call.shape()}) : Concat(parts, axis);
}

Value TranslateRepeat(Translation& call) {
  const Shape counts = call.Ints("repeats");
  Value x = WithRank(call.Self(), static_cast<int>(counts.size()));
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (counts[axis] == 1) continue;
    const auto with = [&](const Shape& middle) {
      return Joined(Dims(x, 0, axis), middle, Dims(x, axis + 1, x.rank()));
    };
    x = Reshape(Broadcast(Reshape(x, with({1, x.dim(axis)})), with({counts[axis], x.dim(axis)})),
                with({counts[axis] * x.dim(axis)}));
  }
  return x;
}

Value TranslateFlip(Translation& call) {
  Value x = WithRank(call.Self(), 1);
  for (const int axis : call.AxesOf("dims", x.rank()))
    x = SliceAxis(x, axis, -1, -x.dim(axis) - 1, -1);
  return x;
}

Value TranslateRoll(Translation& call) {
  Value x = call.Self();
  AxisList axes = call.AxesOf("dims", x.rank());
  if (axes.empty() || x.rank() == 0) {
    x = Reshape(x, {-1});
    axes = {0};
  }
  const Shape shifts = call.Ints("shifts");
  for (size_t i = 0; i < axes.size() && NumElements(x.shape()) > 0; ++i) {
    const int64_t size = x.dim(axes[i]);
    const int64_t cut = (size - shifts[i] % size) % size;
    x = Concat({Slice(x, axes[i], cut, size), Slice(x, axes[i], 0, cut)}, axes[i]);
  }
  return x;
}

Value TranslatePadding(Translation& call) {
  const std::map<std::string, std::string> modes = {{"constant", "constant"},
                                                    {"reflect", "reflect"},
                                                    {"replicate", "edge"},
                                                    {"circular", "wrap"}};
  Value x = call.Self();
  const Shape amounts = call.Ints("pad");
  const std::string& mode = modes.at(call.Text("mode", "constant"));
  const Value fill = ScalarLike(x, call.Number("value"));
  for (int i = 0; 2 * i < std::ssize(amounts) && x.valid(); ++i) {
    x = PadAxis(x, x.rank() - 1 - i, amounts[2 * i], amounts[2 * i + 1], mode, fill);
  }
  return x;
}

Value TranslateTriangle(Translation& call) {
  const Value x = call.Self();
  const Value rows = Positions(call.module(), x.dim(-2), 0, 2) + call.Number("diagonal");
  const Value columns = Positions(call.module(), x.dim(-1), 1, 2);
  return Select(call.op() == "tril" ? LessEqual(columns, rows) : LessEqual(rows, columns), x,
                ScalarLike(x, 0));
}

Value TranslateEmbedding(Translation& call) {
  const Value table = call.Tensor("weight");
  const Value indices = call.Tensor("indices");
  const Value rows = TakeAlong(table, indices, 0, /*wrap_negative=*/false);
  const double padding = call.Number("padding_idx", -1);
  return padding < 0 ? rows : WithPaddingRow(rows, indices, padding);
}

Value TranslateIndexSelect(Translation& call) {
  const Value x = WithRank(call.Self(), 1);
  return TakeAlong(x, call.Tensor("index"), call.Axis("dim", x.rank()), /*wrap_negative=*/false);
}

Value TranslateGatherAlong(Translation& call) {
  const Value x = WithRank(call.Self(), 1);
  const int axis = call.Axis("dim", x.rank());
  if (NumElements(call.Tensor("index").shape()) == 0)
    return Zeros(call.module(), {call.dtype(), call.shape()});
  return GatherElements(x, WithRank(call.Tensor("index"), 1), axis,
                        /*wrap_negative=*/false);
}

// As in NumPy, the lookups take the place of the indexed axes if those are neighbours, and else
// come first.
Value TranslateIndex(Translation& call) {
  const Value x = call.Self();
  std::vector<Value> coordinates = call.Tensors("indices");
  std::vector<int> order = Axes(x.rank());
  std::stable_partition(order.begin(), order.end(), [&](int axis) {
    return axis < std::ssize(coordinates) && coordinates[axis].valid();
  });
  std::erase(coordinates, Value());
  if (std::ranges::count(coordinates, DType::kBool, &Value::dtype) > 0) {
    return call.module().Fail("a mask as an index gives a shape that depends on the data");
  }
  const int count = static_cast<int>(coordinates.size());
  if (count == 1) return TakeAlong(x, coordinates[0], order[0], /*wrap_negative=*/true);
  Shape lookups;
  for (const Value coordinate : coordinates)
    lookups = BroadcastShapes(lookups, coordinate.shape()).value();
  for (Value& coordinate : coordinates) coordinate = Broadcast(coordinate, lookups);
  const Value found = GatherAt(Transpose(x, order), coordinates, lookups, /*shared=*/0);
  if (!found.valid() || order[count - 1] - order[0] != count - 1) return found;
  std::vector<int> back = Axes(found.rank());
  const auto others = back.begin() + std::ssize(lookups);
  std::rotate(back.begin(), others, others + order[0]);
  return Transpose(found, back);
}

Value TranslateSort(Translation& call) {
  const Value x = WithRank(call.Self(), 1);
  const int axis = call.Axis("dim", x.rank());
  const bool is_top = call.op() == "topk";
  call.Ignore(is_top ? "sorted" : "stable");
  const auto [values, places] = SortAlong(x, axis, is_top ? call.Int("k") : x.dim(axis),
                                          call.Flag(is_top ? "largest" : "descending"));
  call.AddResult(places);
  return values;
}

Value TranslateOneHot(Translation& call) {
  const Value labels = call.Self();
  const int64_t classes = call.Int("num_classes");
  const Value checked = CheckedIndices(Reshape(labels, Joined(labels.shape(), {1})), classes,
                                       /*wrap_negative=*/false);
  return checked.valid() ? IsAt(checked, labels.rank(), classes) : Value();
}

}  // namespace

OpTable IndexOps() {
  return {
      {"cat", TranslateCat},
      {"stack", TranslateCat},
      {"repeat", TranslateRepeat},
      {"flip", TranslateFlip},
      {"roll", TranslateRoll},
      {"pad", TranslatePadding},
      {"constant_pad_nd", TranslatePadding},
      {"tril", TranslateTriangle},
      {"triu", TranslateTriangle},
      {"embedding", TranslateEmbedding},
      {"index_select", TranslateIndexSelect},
      {"gather", TranslateGatherAlong},
      {"index", TranslateIndex},
      {"_unsafe_index", TranslateIndex},
      {"sort", TranslateSort},
      {"topk", TranslateSort},
      {"one_hot", TranslateOneHot},
  };
}

}  // namespace pipeshard::aten
