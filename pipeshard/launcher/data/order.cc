#include "pipeshard/launcher/data/order.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "pipeshard/base/numeric.h"

namespace pipeshard {

// A Feistel network permutes the numbers below a power of four. Following its cycle from a row up
// to the next row permutes the rows (Black and Rogaway, 2002).
int64_t ShuffledRow(int64_t place, int64_t rows, uint32_t seed, uint64_t pass) {
  constexpr uint64_t kRounds = 8;
  constexpr int kLeastHalfBits = 3;  // Narrower halves mix poorly.
  const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(rows - 1)));
  const int half_bits = std::max(kLeastHalfBits, (bits + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  const uint64_t key = MixBits(MixBits(uint64_t{seed} + 1) + pass);
  auto value = static_cast<uint64_t>(place);
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left ^= MixBits(key + right * kRounds + round) & mask;
      std::swap(left, right);
    }
    value = left << half_bits | right;
  } while (value >= static_cast<uint64_t>(rows));
  return static_cast<int64_t>(value);
}

}  // namespace pipeshard
