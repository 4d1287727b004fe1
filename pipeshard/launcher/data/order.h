#pragma once

#include <cstdint>

namespace pipeshard {

// The row at `place` in a random order of `rows` rows. Each seed and pass has its own order, which
// takes no memory. Resumed runs rely on it, so it is the same in every release.
int64_t ShuffledRow(int64_t place, int64_t rows, uint32_t seed, uint64_t pass);

}  // namespace pipeshard
