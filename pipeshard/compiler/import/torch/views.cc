// Ops whose results may share their argument's memory.

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/scatter.h"

namespace pipeshard::aten {
namespace {

using Views = std::vector<View>;

Value ReshapeTo(Value x, const Shape& shape) {
  return NumElements(shape) == 0 ? Zeros(Module::Of(x), {x.dtype(), shape}) : Reshape(x, shape);
}

View Reshaped(const Shape& shape) {
  return {[=](Value base) { return ReshapeTo(base, shape); },
          [](Value base, Value written) { return ReshapeTo(written, base.shape()); }};
}

Views ViewInShape(Translation& call, const Shape& /*base*/) {
  for (const char* name : {"shape", "sizes", "dim", "start_dim", "end_dim", "other"})
    call.Ignore(name);
  return {Reshaped(call.shape())};
}

Views Expand(Translation& call, const Shape& base) {
  call.Ignore("other");
  if (NumElements(base) == NumElements(call.shape())) return ViewInShape(call, base);
  return {{[shape = call.shape()](Value x) { return Broadcast(x, shape); }}};
}

Views Permuted(const std::vector<int>& order) {
  return {{[=](Value base) { return Transpose(base, order); },
           [=](Value /*base*/, Value written) {
             return Transpose(written, InversePermutation(order));
           }}};
}

int RankOf(const Shape& shape) { return static_cast<int>(shape.size()); }

Views SwapDims(Translation& call, const Shape& base) {
  std::vector<int> order = Axes(RankOf(base));
  const int first = call.Axis("dim0", RankOf(base));
  const int second = call.Axis("dim1", RankOf(base));
  if (first != second) std::swap(order[first], order[second]);
  return Permuted(order);
}

// What lies from `begin` on along the axis, seen in that shape.
View Window(int axis, int64_t begin, int64_t count, const Shape& shape) {
  return {[=](Value base) { return ReshapeTo(Slice(base, axis, begin, begin + count), shape); },
          [=](Value base, Value written) {
            Shape kept = base.shape();
            kept[axis] = count;
            return WithSlice(base, ReshapeTo(written, kept), axis, begin);
          }};
}

// Each written element is repeated up to the next, and then the steps choose.
Value WithSteps(Value base, Value written, int axis, int64_t begin, int64_t step) {
  const int64_t span = (written.dim(axis) - 1) * step + 1;
  const Value positions = Positions(Module::Of(base), span, axis, base.rank());
  const Value steps = ScalarLike(positions, static_cast<double>(step));
  const Value spread =
      Take(written, Reshape(positions / steps, {span}), axis, /*wrap_negative=*/false);
  const Value between = Slice(base, axis, begin, begin + span);
  return WithSlice(base, Select(Not(Remainder(positions, steps)), spread, between), axis, begin);
}

View Stepping(int axis, int64_t begin, int64_t step, const Shape& shape) {
  const int64_t count = shape[axis];
  if (step == 1 || count <= 1) return Window(axis, begin, count, shape);
  return {[=](Value x) { return SliceAxis(x, axis, begin, begin + (count - 1) * step + 1, step); },
          [=](Value x, Value written) { return WithSteps(x, written, axis, begin, step); }};
}

View Then(const View& first, const View& second) {
  return {[=](Value base) { return second.get(first.get(base)); },
          [=](Value base, Value written) {
            return first.put(base, second.put(first.get(base), written));
          }};
}

Views Diagonal(Translation& call, const Shape& base) {
  const std::array axes = {call.Axis("dim1", RankOf(base)), call.Axis("dim2", RankOf(base))};
  std::vector<int> order = Axes(RankOf(base));
  for (const int axis : axes) std::erase(order, axis);
  order.insert(order.end(), axes.begin(), axes.end());
  const int64_t columns = base[axes[1]];
  const int64_t offset = call.Int("offset");
  Shape flat = call.shape();
  flat.back() = base[axes[0]] * columns;
  const int64_t begin = call.shape().back() == 0 ? 0 : std::max(offset, -offset * columns);
  return {Then(Then(Permuted(order)[0], Reshaped(flat)),
               Stepping(RankOf(flat) - 1, begin, columns + 1, call.shape()))};
}

// Whether each stride passes over all that the smaller ones reach.
bool AreApart(const Shape& shape, const Shape& strides) {
  std::multimap<int64_t, int64_t> sizes;
  for (size_t axis = 0; axis < shape.size(); ++axis) sizes.emplace(strides[axis], shape[axis]);
  int64_t reach = 0;
  for (const auto& [stride, size] : sizes) {
    if (size > 1 && stride <= reach) return false;
    reach += (size - 1) * stride;
  }
  return true;
}

// The caller has seen to it that the base is dense, and begins its memory.
Views AsStrided(Translation& call, const Shape& base) {
  const Shape shape = call.shape();
  const Shape strides = call.Ints("stride");
  Value places = Scalar(call.module(), DType::kInt64, call.Number("storage_offset"));
  if (NumElements(shape) == 0) return {Then(Reshaped({NumElements(base)}), Window(0, 0, 0, shape))};
  int64_t last = call.Int("storage_offset");
  for (int axis = 0; axis < RankOf(shape); ++axis) {
    places = places + Positions(call.module(), shape[axis], axis, RankOf(shape)) *
                          static_cast<double>(strides[axis]);
    last += (shape[axis] - 1) * strides[axis];
  }
  if (last >= NumElements(base)) call.module().Fail("it reaches outside its tensor");
  places = Reshape(Broadcast(places, shape), {-1});
  View view = {[=](Value x) {
    return Reshape(TakeAlong(Reshape(x, {-1}), places, 0, /*wrap_negative=*/false), shape);
  }};
  if (!AreApart(shape, strides)) return {view};
  view.put = [=](Value x, Value written) {
    return Reshape(ScatterElements(Reshape(x, {-1}), places, Reshape(written, {-1}), {}),
                   x.shape());
  };
  return {view};
}

Views SliceOf(Translation& call, const Shape& base) {
  const int axis = call.Axis("dim", RankOf(base));
  const int64_t start = call.Int("start");
  const int64_t begin = std::clamp<int64_t>(start < 0 ? start + base[axis] : start, 0, base[axis]);
  call.Ignore("end");
  return {Stepping(axis, begin, call.Int("step", 1), call.shape())};
}

Views SelectOne(Translation& call, const Shape& base) {
  const int axis = call.Axis("dim", RankOf(base));
  const int64_t index = call.Int("index");
  return {Window(axis, index < 0 ? index + base[axis] : index, 1, call.shape())};
}

Views SplitUp(Translation& call, const Shape& base) {
  for (const char* name : {"split_size", "split_sizes", "chunks"}) call.Ignore(name);
  const int axis = call.Axis("dim", RankOf(base));
  Views parts;
  int64_t begin = 0;
  for (const TensorType& part : call.results()) {
    const int64_t count = call.op() == "unbind" ? 1 : part.shape[axis];
    parts.push_back(Window(axis, std::exchange(begin, begin + count), count, part.shape));
  }
  return parts;
}

Views Unfold(Translation& call, const Shape& base) {
  const int axis = call.Axis("dimension", RankOf(base));
  const auto step = static_cast<double>(call.Int("step"));
  if (base.empty()) return ViewInShape(call, base);
  return {{[=, shape = call.shape()](Value x) {
    Module& module = Module::Of(x);
    const Value indices =
        Positions(module, shape[axis], 0, 2) * step + Positions(module, shape.back(), 1, 2);
    std::vector<int> order = Axes(x.rank() + 1);
    std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
    return Transpose(TakeAlong(x, indices, axis, /*wrap_negative=*/false), order);
  }}};
}

}  // namespace

const std::map<std::string, Viewer>& ViewOps() {
  static const auto* const table = [] {
    auto* ops = new std::map<std::string, Viewer>{
        {"permute", [](Translation& call,
                       const Shape& base) { return Permuted(call.AxesOf("dims", RankOf(base))); }},
        {"transpose", SwapDims},
        {"t",
         [](Translation&, const Shape& base) {
           return Permuted(base.size() == 2 ? std::vector{1, 0} : Axes(RankOf(base)));
         }},
        {"slice", SliceOf},
        {"select", SelectOne},
        {"unfold", Unfold},
        {"diagonal", Diagonal},
        {"as_strided", AsStrided},
    };
    for (const char* name :
         {"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten",
          "squeeze", "unsqueeze", "alias", "contiguous", "detach"}) {
      ops->emplace(name, ViewInShape);
    }
    for (const char* name : {"expand", "expand_as", "broadcast_to"}) ops->emplace(name, Expand);
    for (const char* name : {"split", "split_with_sizes", "chunk", "unbind"})
      ops->emplace(name, SplitUp);
    return ops;
  }();
  return *table;
}

}  // namespace pipeshard::aten
