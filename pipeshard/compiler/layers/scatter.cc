#include "pipeshard/compiler/layers/scatter.h"

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/ops/custom_gradient.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

using enum Combining;

// Up to so many indices along the axis, each is a pass over the data. More are sorted.
constexpr int64_t kMostSteps = 16;
constexpr int64_t kMostExactCount = 1 << 24;

// The sum of the updates for each of `size` places along the axis. Indices that are the same along
// the later axes move whole rows.
Value SumsAt(Value indices, Value updates, int axis, int64_t size) {
  if (!indices.valid()) return {};
  const Value distinct = WithRank(WithoutBroadcast(indices), indices.rank());
  const int rank = updates.rank();
  if (SizeOfDims(distinct, axis + 1, rank) > 1) {
    return SwapAxes(
        SumsAt(SwapAxes(indices, axis, -1), SwapAxes(updates, axis, -1), rank - 1, size), axis, -1);
  }
  const Shape outer = Dims(updates, 0, axis);
  const Shape inner = Dims(updates, axis + 1, rank);
  const int64_t count = updates.dim(axis);
  const Value lists =
      Broadcast(Reshape(distinct, Dims(distinct, 0, axis + 1)), Joined(outer, {count}));
  const Value sums = ScatterRows(Reshape(updates, {NumElements(outer), count, NumElements(inner)}),
                                 Reshape(lists, {NumElements(outer), count}), size);
  return Reshape(sums, Joined(outer, {size}, inner));
}

// How many updates each place gets, with size 1 along the axes that share their indices.
Value CountsAt(Value indices, int axis, int64_t size) {
  Shape shape = WithRank(WithoutBroadcast(indices), indices.rank()).shape();
  shape[axis] = indices.dim(axis);
  return SumsAt(Broadcast(WithoutBroadcast(indices), shape),
                Broadcast(Scalar(Module::Of(indices), DType::kFloat32, 1), shape), axis, size);
}

Value Combined(Combining combining, Value earlier, Value later) {
  if (combining == kAdd) return earlier + later;
  if (combining == kMultiply) return earlier * later;
  if (combining == kReplace) return later;
  return combining == kMax ? Maximum(earlier, later) : Minimum(earlier, later);
}

Value At(Value table, Value indices, int axis) {
  Shape shape = table.shape();
  shape[axis] = indices.dim(axis);
  return GatherElements(table, Broadcast(indices, shape), axis, /*wrap_negative=*/false);
}

Value ScatterInSteps(Value x, Value indices, Value updates, const Scattering& options) {
  const int axis = options.axis;
  for (int64_t i = 0; i < indices.dim(axis); ++i) {
    x = Select(IsAt(Slice(indices, axis, i, i + 1), axis, x.dim(axis)),
               Combined(options.combining, x, Slice(updates, axis, i, i + 1)), x);
  }
  return x;
}

// Once they are sorted, a place's updates are a run, whose last comes to hold them all.
Value ScatterSorted(Value x, Value indices, Value updates, const Scattering& options) {
  const int axis = options.axis;
  const int64_t count = indices.dim(axis);
  const Value counts = CountsAt(indices, axis, x.dim(axis));
  Shape lists = counts.shape();
  lists[axis] = count;
  const auto [keys, order] =
      SortAlong(Broadcast(WithoutBroadcast(indices), lists), axis, count, /*descending=*/false);
  Value runs = At(updates, order, axis);
  for (int64_t shift = 1; shift < count && options.combining != kReplace; shift *= 2) {
    const auto before = [&](Value all) { return Slice(all, axis, 0, count - shift); };
    const auto own = [&](Value all) { return Slice(all, axis, shift, count); };
    const Value joined = Select(Equal(before(keys), own(keys)),
                                Combined(options.combining, before(runs), own(runs)), own(runs));
    runs = Concat({Slice(runs, axis, 0, shift), joined}, axis);
  }
  const Value ends = CumSum(Cast(counts, DType::kInt64), axis, /*reverse=*/false);
  const Value all = At(runs, Maximum(ends + -1, ScalarLike(ends, 0)), axis);
  return Select(IsPositive(counts),
                options.includes_self ? Combined(options.combining, x, all) : all, x);
}

// Equal extremes share the gradient, x among them even if it is not included.
Value WithPyTorchsGradient(Value result, Value x, Value indices, Value updates,
                           const Scattering& options) {
  const int axis = options.axis;
  const Value coming = ComingGradient(result);
  const Value zero = ScalarLike(x, 0);
  const Value is_updated = IsPositive(CountsAt(indices, axis, x.dim(axis)));
  Value of_x = coming;
  Value of_updates = At(coming, indices, axis);
  if (options.combining != kReplace) {
    const Value x_wins = Cast(Equal(x, result), x.dtype());
    const Value wins = Cast(Equal(updates, At(result, indices, axis)), x.dtype());
    const Value share = coming / (x_wins + SumsAt(indices, wins, axis, x.dim(axis)));
    of_x = x_wins * share;
    of_updates = wins * At(share, indices, axis);
  }
  if (options.combining == kReplace || !options.includes_self)
    of_x = Select(is_updated, zero, of_x);
  return WithGradients({result}, {coming}, {x, updates}, {of_x, of_updates})[0];
}

// The indices lie inside the axis.
Value Scatter(Value x, Value indices, Value updates, const Scattering& options) {
  const int axis = options.axis;
  const int64_t count = indices.dim(axis);
  if (options.combining == kAdd && x.dtype() == DType::kFloat32) {
    const Value sums = SumsAt(indices, updates, axis, x.dim(axis));
    if (options.includes_self) return x + sums;
    return Select(IsPositive(CountsAt(indices, axis, x.dim(axis))), sums, x);
  }
  if (count > kMostExactCount)
    return Module::Of(x).Fail("unless it adds floats, it takes at most ", kMostExactCount,
                              " indices along the axis");
  const bool in_steps = count <= kMostSteps && options.includes_self;
  const Value result = (in_steps ? ScatterInSteps : ScatterSorted)(x, indices, updates, options);
  const bool is_plain = options.combining == kMultiply ||
                        (options.combining == kReplace && (count == 1 || ScalarOf(updates)));
  if (is_plain || !result.valid() || x.dtype() != DType::kFloat32) return result;
  return WithPyTorchsGradient(result, x, indices, updates, options);
}

}  // namespace

Value ScatterElements(Value x, Value indices, Value updates, const Scattering& options) {
  if (!x.valid() || !indices.valid() || !updates.valid()) return {};
  if (NumElements(indices.shape()) == 0) return x;
  const int axis = options.axis;
  for (int other = 0; other < x.rank() && indices.rank() == x.rank(); ++other) {
    if (other == axis || indices.dim(other) >= x.dim(other)) continue;
    const Value part =
        ScatterElements(Slice(x, other, 0, indices.dim(other)), indices, updates, options);
    return part.valid() ? WithSlice(x, part, other, 0) : part;
  }
  Shape shape = x.shape();
  shape[axis] = indices.dim(axis);
  if (indices.type() != TensorType{DType::kInt64, shape} ||
      updates.type() != TensorType{x.dtype(), shape}) {
    return Module::Of(x).Fail("its indices and updates must have one shape, within the data's");
  }
  const bool checks_itself = options.combining == kAdd && x.dtype() == DType::kFloat32;
  if (options.wraps || !checks_itself) {
    indices =
        Broadcast(CheckedIndices(WithoutBroadcast(indices), x.dim(axis), options.wraps), shape);
  }
  return indices.valid() ? Scatter(x, indices, updates, options) : indices;
}

Value ScatterMean(Value x, Value indices, Value updates, Scattering options) {
  options.combining = kAdd;
  const Value one = ScalarLike(x, 1);
  const Value sums = ScatterElements(x, indices, updates, options);
  const Value terms =
      ScatterElements(Broadcast(one, x.shape()), indices, Broadcast(one, indices.shape()), options);
  return IsFloat(x.dtype()) ? sums / terms : FloorDivide(sums, terms);
}

Value ScatterAt(Value x, absl::Span<const Value> coordinates, Value updates, int shared,
                Combining combining) {
  if (!updates.valid()) return {};
  const Shape lookups = coordinates[0].shape();
  const int rank = static_cast<int>(lookups.size());
  while (!coordinates.empty() && CountsAlong(coordinates[0], shared, x.dim(shared))) {
    coordinates.remove_prefix(1);
    ++shared;
  }
  const int indexed = shared + static_cast<int>(coordinates.size());
  const Shape groups = Dims(x, 0, shared);
  const Shape entry = Dims(x, indexed, x.rank());
  const Shape each = Dims(updates, shared, rank);
  const Shape shape = Joined(groups, {NumElements(each)}, entry);
  const Value flat =
      WithRank(FlatIndex(Module::Of(x), coordinates, Dims(x, shared, indexed)), rank);
  const Shape lists = Dims(flat, 0, shared);
  const Value indices = Reshape(Broadcast(flat, Joined(lists, each)),
                                Joined(lists, {NumElements(each)}, Shape(entry.size(), 1)));
  const Value written = ScatterElements(
      Reshape(x, Joined(groups, {SizeOfDims(x, shared, indexed)}, entry)),
      Broadcast(indices, shape), Reshape(updates, shape), {shared, combining, /*wraps=*/true});
  return Reshape(written, x.shape());
}

}  // namespace pipeshard
