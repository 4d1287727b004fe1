// A footprint is some bytes of one buffer on each device of a mesh. Equal footprints share a number
// and every answer is remembered, so what a program repeats costs the same for any number of
// devices.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "pipeshard/plan/verify/task_access.h"

namespace pipeshard {

// The bytes of one device, and of all. The value 0 of each stands for no bytes.
enum class ByteSet : int {};
enum class Footprint : int {};

class Footprints {
 public:
  Footprints();

  ByteSet Add(IntervalSet bytes);
  ByteSet Add(Interval bytes);
  // By position, or one for all positions.
  Footprint Add(std::vector<ByteSet> sets);

  // Footprints that meet in a call must be for one mesh.
  Footprint Union(Footprint left, Footprint right);
  bool Overlap(Footprint left, Footprint right);
  // The first position at which `held` lacks some of `needed`.
  std::optional<int> FindLack(Footprint held, Footprint needed);

  const IntervalSet& At(Footprint footprint, int position) const;

 private:
  template <typename Id, typename Answer>
  using Answers = absl::flat_hash_map<std::pair<Id, Id>, Answer>;

  const IntervalSet& Get(ByteSet set) const { return *sets_[static_cast<int>(set)]; }
  ByteSet SetAt(Footprint footprint, int position) const;
  int Positions(Footprint left, Footprint right) const;
  ByteSet Union(ByteSet left, ByteSet right);

  // The lists point to the keys of the maps.
  std::map<IntervalSet, ByteSet> set_numbers_;
  std::vector<const IntervalSet*> sets_;
  std::map<std::vector<ByteSet>, Footprint> footprint_numbers_;
  std::vector<const std::vector<ByteSet>*> footprints_;

  Answers<ByteSet, ByteSet> set_unions_;
  Answers<ByteSet, bool> set_overlaps_;
  Answers<ByteSet, bool> set_contains_;
  Answers<Footprint, Footprint> unions_;
  Answers<Footprint, bool> overlaps_;
  Answers<Footprint, std::optional<int>> lacks_;
};

}  // namespace pipeshard
