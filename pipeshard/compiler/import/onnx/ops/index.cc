// Slices, splits and lookups. Wherever the indices allow it, an axis is left alone rather than
// indexed, because only then can the batch be split along it.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/ops/evaluate.h"

namespace pipeshard::onnx {
namespace {

constexpr int64_t kMaxInspectedIndices = 1 << 22;
constexpr int64_t kMaxParts = 1 << 16;

Shape Joined(Shape first, const Shape& second, const Shape& third = {}) {
  first.insert(first.end(), second.begin(), second.end());
  first.insert(first.end(), third.begin(), third.end());
  return first;
}

// As Python's x[begin:end:step] along one axis.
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
  const Value indices =
      Iota(Module::Of(x), {count}) * static_cast<double>(step) + static_cast<double>(begin);
  return Take(x, indices, axis, /*wrap_negative=*/false);
}

Translated TranslateSlice(OnnxNode& node) {
  Value x = node.Input(0);
  ASSIGN_OR_RETURN(const std::vector<int64_t> begins, node.KnownInts(1));
  ASSIGN_OR_RETURN(const std::vector<int64_t> ends, node.KnownInts(2));
  ASSIGN_OR_RETURN(const std::vector<int64_t> given_axes, node.KnownInts(3));
  ASSIGN_OR_RETURN(std::vector<int64_t> steps, node.KnownInts(4));
  ASSIGN_OR_RETURN(std::vector<int> axes, CheckAxes(given_axes, x.rank()));
  if (axes.empty()) axes = Axes(std::min(static_cast<int>(begins.size()), x.rank()));
  if (steps.empty()) steps.resize(begins.size(), 1);
  if (begins.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size() ||
      std::ranges::count(steps, 0) > 0) {
    return InvalidArgument("it needs a start, an end and a step other than 0 for each axis");
  }
  for (size_t i = 0; i < axes.size() && x.valid(); ++i) {
    x = SliceAxis(x, axes[i], begins[i], ends[i], steps[i]);
  }
  return x;
}

absl::StatusOr<std::vector<Value>> Parts(Value x, int axis, const std::vector<int64_t>& sizes) {
  std::vector<Value> parts;
  int64_t begin = 0;
  for (int64_t size : sizes) {
    if (size < 0 || size > x.dim(axis) - begin) break;
    parts.push_back(Slice(x, axis, begin, begin + size));
    begin += size;
  }
  if (parts.empty() || parts.size() != sizes.size() || begin != x.dim(axis)) {
    return InvalidArgument("the sizes ", ShapeToString(sizes), " do not add up to ", x.dim(axis));
  }
  return parts;
}

// The last ones take what is left.
std::vector<int64_t> ChunkSizes(int64_t total, int64_t chunk, int64_t count) {
  std::vector<int64_t> sizes(count);
  for (int64_t& size : sizes) {
    size = std::min(chunk, total);
    total -= size;
  }
  return sizes;
}

Translated TranslateSplit(OnnxNode& node) {
  const Value x = node.Input(0);
  const int count = std::max(node.proto().output_size(), 1);
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  ASSIGN_OR_RETURN(std::vector<int64_t> sizes, node.KnownInts(1, "split"));
  if (sizes.empty()) sizes = ChunkSizes(x.dim(axis), CeilDiv(x.dim(axis), count), count);
  if (node.Int("num_outputs", count) != count || std::ssize(sizes) != count) {
    return InvalidArgument("it needs one output for each part");
  }
  ASSIGN_OR_RETURN(const std::vector<Value> parts, Parts(x, axis, sizes));
  for (int i = 1; i < count; ++i) node.AddOutput(parts[i]);
  return parts[0];
}

absl::StatusOr<std::vector<Value>> SplitToSequence(OnnxNode& node) {
  const Value x = node.Input(0);
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  ASSIGN_OR_RETURN(std::vector<int64_t> sizes, node.KnownInts(1));
  const bool drops_axis = node.Int("keepdims", 1) == 0 && !node.Input(1).valid();
  if (node.Input(1).rank() == 0) {
    const int64_t chunk = sizes.empty() ? 1 : std::clamp<int64_t>(sizes[0], 0, kMaxElements);
    if (chunk == 0 || CeilDiv(x.dim(axis), chunk) > kMaxParts) {
      return InvalidArgument("a sequence has at most ", kMaxParts, " parts");
    }
    sizes = ChunkSizes(x.dim(axis), chunk, CeilDiv(x.dim(axis), chunk));
  }
  ASSIGN_OR_RETURN(std::vector<Value> parts, Parts(x, axis, sizes));
  if (drops_axis) {
    const Shape shape = Joined(Dims(x, 0, axis), Dims(x, axis + 1, x.rank()));
    for (Value& part : parts) part = Reshape(part, shape);
  }
  return parts;
}

Translated TranslateSequenceAt(OnnxNode& node) {
  const std::vector<Value>& parts = node.Sequence(0);
  ASSIGN_OR_RETURN(const double given, node.KnownScalar(1, 0));
  const int64_t position = SaturateToInt64(given);
  if (position < -std::ssize(parts) || position >= std::ssize(parts)) {
    return InvalidArgument("a sequence of ", parts.size(), " has no part ", position);
  }
  return parts[position < 0 ? position + std::ssize(parts) : position];
}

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

Translated TranslateGather(OnnxNode& node) {
  const Value table = node.Input(0);
  const Value indices = WithoutBroadcast(node.Input(1));
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  const bool wrap_negative = WrapsIndices(node);
  const auto shape_for = [&](Value lookup) {
    return Joined(Dims(table, 0, axis), lookup.shape(), Dims(table, axis + 1, table.rank()));
  };
  const std::optional<int64_t> first = StartOfRun(indices, table.dim(axis), wrap_negative);
  const Value found = first ? Slice(table, axis, *first, *first + NumElements(indices.shape()))
                            : Take(table, indices, axis, wrap_negative);
  return Broadcast(Reshape(found, shape_for(indices)), shape_for(node.Input(1)));
}

Translated TranslateGatherElements(OnnxNode& node) {
  Value table = node.Input(0);
  const int last = table.rank() - 1;
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  if (node.Input(1).rank() != table.rank()) return InvalidArgument("its inputs differ in rank");
  const Value indices = SwapAxes(node.Input(1), axis, last);
  table = SwapAxes(table, axis, last);
  for (int other = 0; other < last; ++other) table = Slice(table, other, 0, indices.dim(other));
  const int64_t groups = SizeOfDims(indices, 0, last);
  const Value found = GatherRows(Reshape(table, {groups, table.dim(last), 1}),
                                 Reshape(indices, {groups, indices.dim(last)}), WrapsIndices(node));
  return SwapAxes(Reshape(found, indices.shape()), axis, last);
}

// Whether each element is known to be its own position along `axis`, which has this size.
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

// One index into the flattened `sizes`. It is out of range if any coordinate is.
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

// Looks up `coordinates`, which have the shape `lookups`, in the table's axes that follow the first
// `shared` ones. Those it has in common with the lookups.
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

Translated TranslateGatherND(OnnxNode& node) {
  const Value table = node.Input(0);
  const Value indices = node.Input(1);
  ASSIGN_OR_RETURN(int shared, CheckAxis(node.Int("batch_dims", 0), indices.rank()));
  if (indices.dim(-1) > table.rank() - shared ||
      Dims(table, 0, shared) != Dims(indices, 0, shared)) {
    return InvalidArgument("the indices ", indices.type().ToString(), " do not fit the data ",
                           table.type().ToString());
  }
  const Shape lookups = Dims(indices, 0, indices.rank() - 1);
  std::vector<Value> coordinates;
  for (int64_t i = 0; i < indices.dim(-1); ++i) {
    const Value coordinate = Reshape(Slice(indices, -1, i, i + 1), lookups);
    // As in x[arange(batch), positions].
    if (coordinates.empty() && CountsAlong(coordinate, shared, table.dim(shared))) {
      ++shared;
    } else {
      coordinates.push_back(coordinate);
    }
  }
  return GatherWithin(table, coordinates, lookups, shared);
}

}  // namespace

OpTable IndexOps() {
  return {
      {"Slice", {3, 5, TranslateSlice}},
      {"Split", {1, 2, TranslateSplit}},
      {"SplitToSequence", {.min_inputs = 1, .max_inputs = 2, .make_sequence = SplitToSequence}},
      {"SequenceAt",
       {.min_inputs = 2,
        .max_inputs = 2,
        .translate = TranslateSequenceAt,
        .takes_sequence = true}},
      {"Gather", {2, 2, TranslateGather}},
      {"GatherElements", {2, 2, TranslateGatherElements}},
      {"GatherND", {2, 2, TranslateGatherND}},
  };
}

}  // namespace pipeshard::onnx
