// Slices, splits and lookups.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard::onnx {
namespace {

constexpr int64_t kMaxParts = 1 << 16;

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

Translated TranslateGather(OnnxNode& node) {
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  return TakeAlong(node.Input(0), node.Input(1), axis, WrapsIndices(node));
}

Translated TranslateGatherElements(OnnxNode& node) {
  ASSIGN_OR_RETURN(const int axis, node.Axis(0));
  if (node.Input(1).rank() != node.Input(0).rank())
    return InvalidArgument("its inputs differ in rank");
  return GatherElements(node.Input(0), node.Input(1), axis, WrapsIndices(node));
}

Translated TranslateGatherND(OnnxNode& node) {
  const Value table = node.Input(0);
  const Value indices = node.Input(1);
  ASSIGN_OR_RETURN(const int shared, CheckAxis(node.Int("batch_dims", 0), indices.rank()));
  if (indices.dim(-1) > table.rank() - shared ||
      Dims(table, 0, shared) != Dims(indices, 0, shared)) {
    return InvalidArgument("the indices ", indices.type().ToString(), " do not fit the data ",
                           table.type().ToString());
  }
  const Shape lookups = Dims(indices, 0, indices.rank() - 1);
  std::vector<Value> coordinates;
  for (int64_t i = 0; i < indices.dim(-1); ++i) {
    coordinates.push_back(Reshape(Slice(indices, -1, i, i + 1), lookups));
  }
  return GatherAt(table, coordinates, lookups, shared);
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
