#include "pipeshard/compiler/layers/indexing.h"

#include <algorithm>
#include <optional>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

constexpr int64_t kMaxInspectedIndices = 1 << 22;

// The first index, if the indices are known to count upwards inside an axis of this size.
std::optional<int64_t> StartOfRun(Value indices, int64_t size, bool wrap_negative) {
  const int64_t count = NumElements(indices.shape());
  if (count == 0 || count > size || indices.dtype() != DType::kInt64) return std::nullopt;
  const std::optional<Array> known = ConstantValue(indices, kMaxInspectedIndices);
  if (!known) return std::nullopt;
  for (int64_t i = 1; i < count; ++i) {
    if ((*known)[i] != (*known)[i - 1] + 1) return std::nullopt;
  }
  int64_t first = SaturateToInt64((*known)[0]);
  if (first < 0 && wrap_negative) first += size;
  return first >= 0 && first <= size - count ? std::optional(first) : std::nullopt;
}

Value GatherWithin(Value table, absl::Span<const Value> coordinates, const Shape& lookups,
                   int shared) {
  const int rank = static_cast<int>(lookups.size());
  const int indexed = shared + static_cast<int>(coordinates.size());
  const Shape sizes = Dims(table, shared, indexed);
  const Shape groups = Dims(table, 0, shared);
  const Shape entry = Dims(table, indexed, table.rank());
  Value flat = WithRank(FlatIndex(Module::Of(table), coordinates, sizes), rank);
  const Shape each = Dims(flat, shared, rank);
  if (SizeOfDims(flat, 0, shared) != 1) flat = Broadcast(flat, Joined(groups, each));
  const Value found =
      GatherRows(Reshape(table, {NumElements(groups), NumElements(sizes), NumElements(entry)}),
                 Reshape(flat, {SizeOfDims(flat, 0, shared), NumElements(each)}),
                 /*wrap_negative=*/true);
  return Broadcast(Reshape(found, Joined(groups, each, entry)), Joined(lookups, entry));
}

// The index inside an axis of this size that a position outside it copies.
Value SourceOf(Value position, int64_t size, const std::string& mode) {
  const Value last = ScalarLike(position, static_cast<double>(size - 1));
  if (mode == "wrap") return Modulo(position, last + 1);
  if (mode == "edge" || size == 1) return Minimum(Maximum(position, ScalarLike(last, 0)), last);
  const Value phase = Modulo(position, last * 2);
  return Minimum(phase, last * 2 - phase);
}

// What lies at `count` positions along the axis, from `first` on.
Value Border(Value x, int axis, int64_t first, int64_t count, const std::string& mode, Value fill) {
  Shape shape = x.shape();
  shape[axis] = std::max<int64_t>(count, 0);
  if (mode == "constant" || count <= 0) return Broadcast(fill, shape);
  if (x.dim(axis) == 0) return Module::Of(fill).Fail("an empty axis has nothing to pad with");
  const Value positions = Iota(Module::Of(fill), {count}) + static_cast<double>(first);
  return Take(x, SourceOf(positions, x.dim(axis), mode), axis, /*wrap_negative=*/false);
}

}  // namespace

Shape Joined(Shape first, const Shape& second, const Shape& third) {
  first.insert(first.end(), second.begin(), second.end());
  first.insert(first.end(), third.begin(), third.end());
  return first;
}

Value SliceAxis(Value x, int axis, int64_t begin, int64_t end, int64_t step) {
  const int64_t size = x.dim(axis);
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto resolve = [&](int64_t index) {
    return std::clamp(index < 0 ? index + size : index, lowest, size + lowest);
  };
  begin = resolve(begin);
  end = resolve(end);
  if (step < 0 && size > 0) begin = std::max<int64_t>(begin, 0);
  step = std::clamp(step, -size - 1, size + 1);
  const int64_t count = CeilDiv(step > 0 ? end - begin : begin - end, std::abs(step));
  if (count <= 0) return Slice(x, axis, 0, 0);
  if (step == 1 || count == 1) return Slice(x, axis, begin, begin + count);
  if (step > 1 && count * step == size) {  // A view.
    const Value groups =
        Reshape(x, Joined(Dims(x, 0, axis), {count, step}, Dims(x, axis + 1, x.rank())));
    return Reshape(Slice(groups, axis + 1, begin, begin + 1),
                   Joined(Dims(x, 0, axis), {count}, Dims(x, axis + 1, x.rank())));
  }
  const Value indices =
      Iota(Module::Of(x), {count}) * static_cast<double>(step) + static_cast<double>(begin);
  return Take(x, indices, axis, /*wrap_negative=*/false);
}

Value WithSlice(Value x, Value part, int axis, int64_t begin) {
  const int64_t end = begin + part.dim(axis);
  return Concat({Slice(x, axis, 0, begin), part, Slice(x, axis, end, x.dim(axis))}, axis);
}

Value TakeAlong(Value table, Value indices, int axis, bool wrap_negative) {
  const Value distinct = WithoutBroadcast(indices);
  const auto shape_for = [&](Value lookup) {
    return Joined(Dims(table, 0, axis), lookup.shape(), Dims(table, axis + 1, table.rank()));
  };
  const std::optional<int64_t> first = StartOfRun(distinct, table.dim(axis), wrap_negative);
  const Value found = first ? Slice(table, axis, *first, *first + NumElements(distinct.shape()))
                            : Take(table, distinct, axis, wrap_negative);
  return Broadcast(Reshape(found, shape_for(distinct)), shape_for(indices));
}

Value GatherElements(Value table, Value indices, int axis, bool wrap_negative) {
  const int last = table.rank() - 1;
  for (int other = 0; other <= last; ++other) {
    if (other != axis) table = Slice(table, other, 0, indices.dim(other));
  }
  if (!table.valid()) return {};
  if (const Value distinct = WithoutBroadcast(indices);
      SizeOfDims(distinct, axis + 1, last + 1) == 1) {
    // Indices that were expanded over the features take whole rows.
    const Shape lookups = Dims(indices, 0, axis + 1);
    const int64_t groups = SizeOfDims(indices, 0, axis);
    const Value rows =
        Reshape(table, {groups, table.dim(axis), SizeOfDims(table, axis + 1, last + 1)});
    const Value places = Broadcast(Reshape(distinct, Dims(distinct, 0, axis + 1)), lookups);
    return Reshape(GatherRows(rows, Reshape(places, {groups, indices.dim(axis)}), wrap_negative),
                   indices.shape());
  }
  indices = SwapAxes(indices, axis, last);
  table = SwapAxes(table, axis, last);
  const int64_t groups = SizeOfDims(indices, 0, last);
  const Value found = GatherRows(Reshape(table, {groups, table.dim(last), 1}),
                                 Reshape(indices, {groups, indices.dim(last)}), wrap_negative);
  return SwapAxes(Reshape(found, indices.shape()), axis, last);
}

bool CountsAlong(Value indices, int axis, int64_t size) {
  const Value distinct = WithoutBroadcast(indices);
  if (axis >= indices.rank() || indices.dim(axis) != size || distinct.dim(axis) != size) {
    return false;
  }
  const std::optional<Array> known = ConstantValue(distinct, kMaxInspectedIndices);
  if (!known) return false;
  const int64_t inner = SizeOfDims(distinct, axis + 1, distinct.rank());
  for (int64_t i = 0; i < known->size(); ++i) {
    if (SaturateToInt64((*known)[i]) != i / inner % size) return false;
  }
  return true;
}

Value FlatIndex(Module& module, absl::Span<const Value> coordinates, const Shape& sizes) {
  if (coordinates.size() == 1) return WithoutBroadcast(coordinates[0]);
  Value flat = Scalar(module, DType::kInt64, 0);
  Value inside = Scalar(module, DType::kBool, 1);
  for (size_t i = 0; i < coordinates.size(); ++i) {
    const Value given = WithoutBroadcast(coordinates[i]);
    const Value zero = ScalarLike(given, 0);
    const Value size = ScalarLike(given, static_cast<double>(sizes[i]));
    const Value index = Select(Less(given, zero), given + size, given);
    inside = Minimum(inside, Minimum(LessEqual(zero, index), Less(index, size)));
    flat = flat * size + index;
  }
  return Select(inside, flat, ScalarLike(flat, static_cast<double>(NumElements(sizes))));
}

Value GatherAt(Value table, absl::Span<const Value> coordinates, const Shape& lookups, int shared) {
  // As in x[arange(batch), positions].
  while (!coordinates.empty() && CountsAlong(coordinates[0], shared, table.dim(shared))) {
    coordinates.remove_prefix(1);
    ++shared;
  }
  return GatherWithin(table, coordinates, lookups, shared);
}

Value CountPlaces(Value indices, int64_t length) {
  const Value one = Scalar(Module::Of(indices), DType::kFloat32, 1);
  return ScatterRows(Broadcast(one, {indices.dim(0), indices.dim(1), 1}), indices, length);
}

Value IsAt(Value indices, int axis, int64_t size) {
  return Equal(indices, Positions(Module::Of(indices), size, axis, indices.rank()));
}

Sorted SortAlong(Value x, int axis, int64_t count, bool descending) {
  const Value places = SortedPlaces(x, axis, count, descending);
  return {places.valid() ? GatherElements(x, places, axis, /*wrap_negative=*/false) : Value(),
          places};
}

Value PadAxis(Value x, int axis, int64_t before, int64_t after, const std::string& mode,
              Value fill) {
  const auto cut = [](int64_t amount) { return -std::clamp<int64_t>(amount, -kMaxElements, 0); };
  const Value kept = Slice(x, axis, cut(before), x.dim(axis) - cut(after));
  if (!kept.valid()) return {};
  if (mode == "wrap") x = kept;
  return Concat({Border(x, axis, -std::max<int64_t>(before, 0), before, mode, fill), kept,
                 Border(x, axis, x.dim(axis), after, mode, fill)},
                axis);
}

}  // namespace pipeshard
