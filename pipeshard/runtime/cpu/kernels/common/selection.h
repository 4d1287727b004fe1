// A list of indices of a dimension.
#pragma once

#include <cstdint>

namespace pipeshard::cpu {

class Selection {
 public:
  // Indices that follow each other without a gap.
  struct Run {
    int64_t place;  // Among the chosen.
    int64_t first;
    int64_t count;
  };
  class RunRange;

  // The first `count`.
  Selection(int64_t count) : count_(count) {}  // NOLINT(google-explicit-constructor)

  // They may repeat, and must outlive it.
  Selection(const int64_t* indices, int64_t count) : count_(count), indices_(indices) {}

  // Those whose bool is true. `room` takes as many numbers as there are bools.
  static Selection Where(const uint8_t* bools, int64_t size, int64_t* room) {
    Selection chosen(0);
    for (int64_t i = 0; i < size; ++i) {
      room[chosen.count_] = i;
      chosen.count_ += bools[i] != 0 ? 1 : 0;
    }
    if (chosen.count_ > 0 && room[chosen.count_ - 1] >= chosen.count_) chosen.indices_ = room;
    return chosen;
  }

  const int64_t* indices() const {
    return indices_;
  }  // Null without gaps. Only their differences count.
  int64_t size() const { return count_; }
  bool has_gaps() const { return indices_ != nullptr; }
  int64_t operator[](int64_t place) const { return has_gaps() ? indices_[place] - origin_ : place; }

  // `count` of them from `place` on, as distances from the first of those.
  Selection Part(int64_t place, int64_t count) const {
    if (!has_gaps() || count == 0) return count;
    Selection part(indices_ + place, count);
    part.origin_ = indices_[place];
    return part.RunAt(0) < count ? part : count;
  }

  // The length of the run from `place` on.
  int64_t RunAt(int64_t place) const {
    if (!has_gaps() || place == count_) return count_ - place;
    int64_t run = 1;
    while (place + run < count_ && indices_[place + run] == indices_[place] + run) ++run;
    return run;
  }
  RunRange Runs() const;

 private:
  int64_t count_;
  const int64_t* indices_ = nullptr;
  int64_t origin_ = 0;
};

// It is its own iterator.
class Selection::RunRange {
 public:
  struct End {};

  explicit RunRange(Selection all) : all_(all), count_(all.RunAt(0)) {}

  RunRange begin() const { return *this; }
  static End end() { return {}; }
  bool operator==(End /*end*/) const { return count_ == 0; }
  Run operator*() const { return {place_, all_[place_], count_}; }
  void operator++() {
    place_ += count_;
    count_ = all_.RunAt(place_);
  }

 private:
  Selection all_;
  int64_t place_ = 0;
  int64_t count_;
};

inline Selection::RunRange Selection::Runs() const { return RunRange(*this); }

}  // namespace pipeshard::cpu
