// Padding through the ops that only move elements.
#include <numeric>

#include "pipeshard/compiler/import/torch/padding/padded.h"

namespace pipeshard::aten {
namespace {

std::vector<int> SameAxes(int rank) {
  std::vector<int> sources(rank);
  std::iota(sources.begin(), sources.end(), 0);
  return sources;
}

std::vector<int64_t> StridesOf(const PaddedAxes& axes) {
  std::vector<int64_t> strides(axes.size(), 1);
  for (auto i = std::ssize(axes) - 2; i >= 0; --i) strides[i] = strides[i + 1] * axes[i + 1].size();
  return strides;
}

// Each length must lie within one axis of the result, and alone there.
MaybePadded Reshaped(const PaddedCall& call) {
  const Padded& self = call.Self();
  const std::vector<int64_t> old_strides = StridesOf(self.axes());
  const std::vector<int64_t> strides = StridesOf(call.axes);
  PaddedAxes axes = call.axes;
  std::vector<int> sources(call.rank(), -1);
  int to = 0;
  for (int from = 0; from < self.rank(); ++from) {
    const PaddedAxis& old = self.axes()[from];
    if (!old.grows()) continue;
    while (to < call.rank() && !axes[to].grows()) ++to;
    const int64_t stride = old_strides[from] * old.inner;
    if (to == call.rank() || stride % strides[to] != 0) return std::nullopt;
    const int64_t inner = stride / strides[to];
    axes[to] = {old.real, old.padded, axes[to].size() / (old.padded * inner), inner};
    sources[to++] = from;
  }
  for (int axis = 0; axis < call.rank(); ++axis) {
    if (axes[axis].grows() && sources[axis] < 0) return std::nullopt;
  }
  return self.Rearranged(std::move(axes), sources);
}

Padded Picked(const Padded& self, const std::vector<int>& sources) {
  PaddedAxes axes;
  for (const int source : sources) axes.push_back(self.axes().at(source));
  return self.Rearranged(std::move(axes), sources);
}

MaybePadded Permuted(const PaddedCall& call) {
  std::vector<int> sources = call.Ints("dims");
  for (int& source : sources) source += source < 0 ? call.rank() : 0;
  return Picked(call.Self(), sources);
}

MaybePadded Transposed(const PaddedCall& call) {
  if (call.rank() < 2) return call.Self();
  std::vector<int> sources = SameAxes(call.rank());
  const int second = call.call.op == "t" ? 1 : call.Axis("dim1", call.rank());
  std::swap(sources.at(call.Axis("dim0", call.rank())), sources.at(second));
  return Picked(call.Self(), sources);
}

MaybePadded Expanded(const PaddedCall& call) {
  const Padded& self = call.Self();
  PaddedAxes axes = call.axes;
  for (int axis = 0; axis < self.rank(); ++axis) {
    if (self.axes()[axis].size() > 1) axes[call.rank() - self.rank() + axis] = self.axes()[axis];
  }
  return Padded(axes, [&](Region region) { return self.At(region, call.rank()); });
}

MaybePadded Selected(const PaddedCall& call) {
  const Padded& self = call.Self();
  const int axis = call.Axis("dim", self.rank());
  const PaddedAxis& along = self.axes().at(axis);
  if (along.grows() && (!along.is_plain() || call.Number("index") < 0)) return std::nullopt;
  std::vector<int> sources = SameAxes(self.rank());
  sources.erase(sources.begin() + axis);
  return Picked(self, sources);
}

MaybePadded Sliced(const PaddedCall& call) {
  const Padded& self = call.Self();
  const int axis = call.Axis("dim", call.rank());
  const PaddedAxis old = self.axes().at(axis);
  PaddedAxes axes = self.axes();
  axes[axis] = call.axes[axis];
  if (!old.grows()) return self.Rearranged(axes, SameAxes(call.rank()));
  const double start = call.Number("start");
  if (call.call.op != "slice" || start < 0 || call.Number("step", 1) != 1) return std::nullopt;
  if (axes[axis].size() == old.size() && axes[axis].real == old.real * old.outer * old.inner) {
    return self;
  }
  if (!old.is_plain()) return std::nullopt;
  const bool ends_early =
      start + static_cast<double>(axes[axis].real) < static_cast<double>(old.real);
  return Padded(axes, [&](Region region) {
    return self.At(region) | self.At(ends_early ? region & ~Beyond(axis) : region);
  });
}

// Along a length, only the last part may grow.
MaybePadded Concatenated(const PaddedCall& call) {
  const int axis = call.Axis("dim", call.rank());
  const std::vector<Argument>& parts = call.Find("tensors")->list;
  const Padded& last = *call.Tensor(parts.back());
  if (last.rank() != call.rank() || !last.axes()[axis].is_plain()) return std::nullopt;
  PaddedAxes axes = last.axes();
  axes[axis] = call.axes[axis];
  for (size_t i = 0; i + 1 < parts.size(); ++i) {
    PaddedAxes own = call.Tensor(parts[i])->axes();
    if (own.size() != axes.size() || own[axis].grows()) return std::nullopt;
    own[axis] = axes[axis];
    if (own != axes) return std::nullopt;
  }
  return Padded(axes, [&](Region region) {
    Bounds bounds = last.At(region);
    if ((region & Beyond(axis)) != 0) return bounds;
    for (const Argument& part : parts) bounds = bounds | call.Tensor(part)->At(region);
    return bounds;
  });
}

// What is added after a length falls on padding, which must already have that value.
MaybePadded Extended(const PaddedCall& call) {
  const Padded& self = call.Self();
  const Argument* mode = call.Find("mode");
  if (mode != nullptr && mode->text != "constant") return std::nullopt;
  const std::vector<int> amounts = call.Ints("pad");
  const double value = call.Number("value");
  PaddedAxes axes = self.axes();
  for (int i = 0; i < std::ssize(amounts); ++i) {
    const int axis = self.rank() - 1 - i / 2;
    if (amounts[i] == 0) continue;
    if (amounts[i] < 0 || !self.axes()[axis].is_plain()) return std::nullopt;
    const bool follows_length = i % 2 == 1 && self.axes()[axis].grows();
    if (follows_length && !self.AllPadding([&](Bounds each) { return each.Is(value); })) {
      return std::nullopt;
    }
    axes[axis] = call.axes[axis];
  }
  return Padded(axes, [&](Region region) { return self.At(region) | Bounds::Of(value); });
}

MaybePadded Embedded(const PaddedCall& call) {
  const Padded& table = *call.Tensor("weight");
  const Padded& indices = *call.Tensor("indices");
  const auto is_in_range = [&](Bounds each) { return each.IsIndexOf(table.axes()[0].size()); };
  if (table.growing() != 0 || !indices.AllPadding(is_in_range)) return std::nullopt;
  PaddedAxes axes = indices.axes();
  axes.push_back(table.axes()[1]);
  return Padded(axes);
}

MaybePadded Gathered(const PaddedCall& call) {
  const Padded& self = call.Self();
  const Padded& index = *call.Tensor("index");
  if (self.rank() == 0) return std::nullopt;
  const int axis = call.Axis("dim", self.rank());
  for (int other = 0; other < self.rank(); ++other) {
    const PaddedAxis& own = self.axes()[other];
    if (own.grows() && (other == axis || own != index.axes()[other])) return std::nullopt;
    if (other != axis && !index.axes()[other].is_plain() && !own.grows()) return std::nullopt;
  }
  const auto is_in_range = [&](Bounds each) { return each.IsIndexOf(self.axes()[axis].size()); };
  if (!index.AllPadding(is_in_range)) return std::nullopt;
  return Padded(index.axes(), [&](Region region) { return self.At(region); });
}

// With a tensor of indices for each leading axis, and no length after those.
MaybePadded Indexed(const PaddedCall& call) {
  const Padded& self = call.Self();
  const std::vector<Argument>& indices = call.Find("indices")->list;
  std::optional<PaddedAxes> axes = PaddedAxes();
  for (int axis = 0; axis < std::ssize(indices) && axes; ++axis) {
    const Padded* index = call.Tensor(indices[axis]);
    const PaddedAxis& along = self.axes().at(axis);
    if (index == nullptr || !along.is_plain() || (along.grows() && index->At(0).low < 0) ||
        !index->AllPadding([&](Bounds each) { return each.IsIndexOf(along.padded); })) {
      return std::nullopt;
    }
    axes = BroadcastAxes(*axes, index->axes());
  }
  if (!axes || self.growing() >> indices.size() != 0) return std::nullopt;
  const int rank = static_cast<int>(axes->size());
  axes->insert(axes->end(), self.axes().begin() + std::ssize(indices), self.axes().end());
  bool is_decided = true;
  Padded result(*axes, [&](Region region) {
    Region source = 0;
    for (int axis = 0; axis < std::ssize(indices); ++axis) {
      const Bounds index = call.Tensor(indices[axis])->At(region, rank);
      const PaddedAxis& along = self.axes()[axis];
      if (!along.grows() || index.IsIndexOf(along.real)) continue;
      is_decided &= region != 0 && index.low >= static_cast<double>(along.real);
      source |= Beyond(axis);
    }
    return self.At(source);
  });
  return is_decided ? MaybePadded(std::move(result)) : std::nullopt;
}

}  // namespace

PaddingRules MovementPaddingRules() {
  PaddingRules rules = {{"permute", Permuted},   {"select", Selected}, {"cat", Concatenated},
                        {"embedding", Embedded}, {"gather", Gathered}, {"index", Indexed}};
  const auto add = [&](std::initializer_list<const char*> names, const PaddingRule& rule) {
    for (const char* name : names) rules.emplace(name, rule);
  };
  add({"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten",
       "squeeze", "unsqueeze", "alias", "contiguous", "detach"},
      Reshaped);
  add({"transpose", "t"}, Transposed);
  add({"expand", "expand_as", "broadcast_to"}, Expanded);
  add({"slice", "split", "split_with_sizes", "chunk"}, Sliced);
  add({"pad", "constant_pad_nd"}, Extended);
  return rules;
}

}  // namespace pipeshard::aten
