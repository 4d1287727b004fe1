#pragma once

#include <cstdint>

namespace pipeshard {

// Sizes that choose how collectives run. They must be the same on every rank.
struct CommunicatorOptions {
  // A large collective runs in segments, in which a rank handles about this much at a time.
  int64_t chunk_bytes = int64_t{512} << 10;
  // Up to this size, few rounds matter more than few bytes.
  int64_t small_bytes = int64_t{32} << 10;
};

}  // namespace pipeshard
