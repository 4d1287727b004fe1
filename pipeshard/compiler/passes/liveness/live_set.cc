#include "pipeshard/compiler/passes/liveness/live_set.h"

#include <algorithm>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// More come only from a tensor that is cut into many slices, which then need all of it.
constexpr size_t kMostMarks = 6;

// `bools` has an element for each index of the places, in their order.
Value SpreadOver(Value bools, const std::vector<DimFactor>& places, const Shape& shape) {
  Shape sizes;
  for (const DimFactor& place : places) sizes.push_back(place.size);
  std::vector<int> order = Axes(static_cast<int>(places.size()));
  std::ranges::sort(order, {}, [&](int i) { return std::pair(places[i].dim, -places[i].inner); });

  Shape own;     // With a 1 for each part of a dimension that lies between its places.
  Shape filled;  // With the sizes of those.
  Shape result(shape.size(), 1);
  const auto add = [&](int64_t size, bool is_own) {
    if (size == 1) return;
    own.push_back(is_own ? size : 1);
    filled.push_back(size);
  };
  for (auto next = order.begin(); next != order.end();) {
    const int dim = places[*next].dim;
    int64_t left = result[dim] = shape[dim];
    for (; next != order.end() && places[*next].dim == dim; left = places[*next++].inner) {
      add(left / (places[*next].size * places[*next].inner), false);
      add(places[*next].size, true);
    }
    add(left, false);
  }
  return Reshape(Broadcast(Reshape(Transpose(Reshape(bools, sizes), order), own), filled), result);
}

}  // namespace

LiveSet LiveSet::All() {
  LiveSet all;
  all.is_all_ = true;
  return all;
}

LiveSet LiveSet::Where(Value mask, const Shape& shape) {
  mask = WithoutBroadcast(WithRank(WithoutBroadcast(mask), static_cast<int>(shape.size())));
  if (NumElements(mask.shape()) <= 1 || NumElements(shape) == 0) return All();
  Places places;
  for (int dim = 0; dim < mask.rank(); ++dim) {
    if (mask.dim(dim) > 1) places.push_back({dim, mask.dim(dim)});
  }
  LiveSet set;
  set.marks_ = {MarkAt(Reshape(mask, {-1}), places, shape)};
  return set;
}

void LiveSet::Add(const LiveSet& other) {
  for (const Mark& mark : other.marks_) {
    if (std::ranges::count(marks_, mark) == 0) marks_.push_back(mark);
  }
  if (is_all_ || other.is_all_ || marks_.size() > kMostMarks) *this = All();
}

LiveSet::Mark LiveSet::MarkAt(Value bools, const Places& places, const Shape& shape) {
  const Shape strides = DenseStrides(shape);
  Mark mark = {bools};
  for (const DimFactor& place : places) {
    Axis axis = {place.size, place.inner * strides[place.dim]};
    if (!mark.axes.empty() && mark.axes.back().stride == axis.size * axis.stride) {
      axis.size *= mark.axes.back().size;
      mark.axes.pop_back();
    }
    mark.axes.push_back(axis);
  }
  return mark;
}

// Nothing if an axis cuts across the dimensions.
std::optional<LiveSet::Places> LiveSet::PlacesOf(const Mark& mark, const Shape& shape) {
  const Shape strides = DenseStrides(shape);
  Places places;
  for (const auto& [size, stride] : mark.axes) {
    for (int dim = 0; dim < std::ssize(shape); ++dim) {
      const int64_t end = strides[dim] * shape[dim];
      const int64_t low = std::max(stride, strides[dim]);
      const int64_t high = std::min(stride * size, end);
      if (low >= high) continue;
      if (low % strides[dim] != 0 || low % stride != 0 || high % low != 0 || end % high != 0)
        return std::nullopt;
      places.push_back({dim, high / low, low / strides[dim]});
    }
  }
  return places;
}

// `move` gives the place in the other tensor, if that has one.
template <typename Move>
LiveSet LiveSet::Moved(const Shape& from, const Shape& to, const Move& move) const {
  if (is_all_ || NumElements(to) == 0) return All();
  LiveSet moved;
  for (const Mark& mark : marks_) {
    Places places = PlacesOf(mark, from).value();
    for (DimFactor& place : places) {
      const std::optional<DimFactor> other = move(place);
      if (!other) return All();
      place = *other;
    }
    moved.marks_.push_back(MarkAt(mark.bools, places, to));
  }
  return moved;
}

// By a factor rule, an interval of a result follows from that interval of each operand.
LiveSet LiveSet::InOperand(const FactorRule& rule, const OpTypes& types, int result,
                           int operand) const {
  return Moved(types.results[result].shape, types.operands[operand].shape,
               [&](const DimFactor& place) {
                 const auto part = rule.PartAt(rule.results[result], place);
                 return part ? rule.PlaceOf(rule.operands[operand], *part) : std::nullopt;
               });
}

LiveSet LiveSet::InRowsOf(const Shape& own, const Shape& other) const {
  return Moved(own, other, [&](const DimFactor& place) {
    return place.dim + 1 < std::ssize(own) ? std::optional(place) : std::nullopt;
  });
}

LiveSet LiveSet::In(const Shape& shape) const {
  const auto fits = [&](const Mark& mark) { return PlacesOf(mark, shape).has_value(); };
  return std::ranges::all_of(marks_, fits) ? *this : All();
}

bool LiveSet::VariesAlong(const Shape& shape, int dim) const {
  return std::ranges::any_of(marks_, [&](const Mark& mark) {
    return std::ranges::count(PlacesOf(mark, shape).value(), dim, &DimFactor::dim) > 0;
  });
}

std::vector<Value> LiveSet::Parts(const Shape& shape) const {
  std::vector<Value> parts;
  parts.reserve(marks_.size());
  for (const Mark& mark : marks_)
    parts.push_back(SpreadOver(mark.bools, PlacesOf(mark, shape).value(), shape));
  return parts;
}

Value LiveSet::Mask(const Shape& shape) const {
  Value all;
  for (const Value part : Parts(shape)) all = all.valid() ? Maximum(all, part) : part;
  return all;
}

}  // namespace pipeshard
