#include "pipeshard/plan/verify/footprints.h"

#include <algorithm>

#include "pipeshard/plan/verify/support.h"

namespace pipeshard {
namespace {

template <typename Value, typename Id>
Id Number(Value value, std::map<Value, Id>& numbers, std::vector<const Value*>& values) {
  const auto [entry, is_new] =
      numbers.try_emplace(std::move(value), static_cast<Id>(values.size()));
  if (is_new) values.push_back(&entry->first);
  return entry->second;
}

}  // namespace

Footprints::Footprints() { Add(std::vector{Add(IntervalSet())}); }

ByteSet Footprints::Add(IntervalSet bytes) { return Number(std::move(bytes), set_numbers_, sets_); }

ByteSet Footprints::Add(Interval bytes) {
  IntervalSet set;
  set.Add(bytes);
  return Add(std::move(set));
}

Footprint Footprints::Add(std::vector<ByteSet> sets) {
  if (std::ranges::count(sets, sets.front()) == std::ssize(sets)) sets.resize(1);
  return Number(std::move(sets), footprint_numbers_, footprints_);
}

Footprint Footprints::Union(Footprint left, Footprint right) {
  return Remembered(unions_, {left, right}, [&] {
    std::vector<ByteSet> sets(Positions(left, right));
    for (int i = 0; i < std::ssize(sets); ++i) sets[i] = Union(SetAt(left, i), SetAt(right, i));
    return Add(std::move(sets));
  });
}

ByteSet Footprints::Union(ByteSet left, ByteSet right) {
  return Remembered(set_unions_, {left, right}, [&] {
    if (Get(left).Contains(Get(right))) return left;
    IntervalSet both = Get(left);
    both.Add(Get(right));
    return Add(std::move(both));
  });
}

bool Footprints::Overlap(Footprint left, Footprint right) {
  return Remembered(overlaps_, {left, right}, [&] {
    for (int i = 0; i < Positions(left, right); ++i) {
      const auto overlap = [&] { return At(left, i).Overlaps(At(right, i)); };
      if (Remembered(set_overlaps_, {SetAt(left, i), SetAt(right, i)}, overlap)) return true;
    }
    return false;
  });
}

std::optional<int> Footprints::FindLack(Footprint held, Footprint needed) {
  return Remembered(lacks_, {held, needed}, [&]() -> std::optional<int> {
    for (int i = 0; i < Positions(held, needed); ++i) {
      const auto contains = [&] { return At(held, i).Contains(At(needed, i)); };
      if (!Remembered(set_contains_, {SetAt(held, i), SetAt(needed, i)}, contains)) return i;
    }
    return std::nullopt;
  });
}

const IntervalSet& Footprints::At(Footprint footprint, int position) const {
  return Get(SetAt(footprint, position));
}

ByteSet Footprints::SetAt(Footprint footprint, int position) const {
  const std::vector<ByteSet>& sets = *footprints_[static_cast<int>(footprint)];
  return sets[sets.size() == 1 ? 0 : position];
}

int Footprints::Positions(Footprint left, Footprint right) const {
  return static_cast<int>(std::max(footprints_[static_cast<int>(left)]->size(),
                                   footprints_[static_cast<int>(right)]->size()));
}

}  // namespace pipeshard
