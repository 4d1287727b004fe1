// Ops whose results may share their argument's memory.

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard::aten {
namespace {

using Views = std::vector<View>;

Value ReshapeTo(Value x, const Shape& shape) {
  return NumElements(shape) == 0 ? Zeros(Module::Of(x), {x.dtype(), shape}) : Reshape(x, shape);
}

Views ViewInShape(Translation& call, const Shape& /*base*/) {
  for (const char* name : {"shape", "sizes", "dim", "start_dim", "end_dim", "other"})
    call.Ignore(name);
  return {{[shape = call.shape()](Value base) { return ReshapeTo(base, shape); },
           [](Value base, Value written) { return ReshapeTo(written, base.shape()); }}};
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

Views SliceOf(Translation& call, const Shape& base) {
  const int axis = call.Axis("dim", RankOf(base));
  const int64_t start = call.Int("start");
  const int64_t begin = std::clamp<int64_t>(start < 0 ? start + base[axis] : start, 0, base[axis]);
  const int64_t count = call.shape()[axis];
  const int64_t step = call.Int("step", 1);
  call.Ignore("end");
  if (step == 1 || count <= 1) return {Window(axis, begin, count, call.shape())};
  return {{[=](Value x) { return SliceAxis(x, axis, begin, begin + (count - 1) * step + 1, step); },
           [=](Value x, Value written) { return WithSteps(x, written, axis, begin, step); }}};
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
