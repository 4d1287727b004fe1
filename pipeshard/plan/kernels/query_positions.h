// Where a device's queries lie in their sequence. GPU kernels use it too.
#pragma once

#include <cstdint>

namespace pipeshard {

// The device has `tile` positions of every `period`, from `begin` on. By default it has all.
struct QueryPositions {
  constexpr bool are_plain() const { return tile == period && skipped == 0; }

  // It rises with the query.
  constexpr int64_t Of(int64_t query) const {
    query += skipped;
    return tile == period ? query : query / tile * period + begin + query % tile;
  }

  // How many queries lie before that position.
  constexpr int64_t CountBefore(int64_t position) const {
    int64_t count = position;
    if (tile != period) {
      const int64_t inside = position % period - begin;
      count = position / period * tile + (inside < 0 ? 0 : inside < tile ? inside : tile);
    }
    return count < skipped ? 0 : count - skipped;
  }

  int64_t period = 1;
  int64_t begin = 0;
  int64_t tile = 1;     // Never 0.
  int64_t skipped = 0;  // The device's queries before query 0.
};

}  // namespace pipeshard
