#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace pipeshard {

struct ArenaUnmapper {
  size_t bytes = 0;
  void operator()(std::byte* start) const;
};

using Arena = std::unique_ptr<std::byte, ArenaUnmapper>;

// Zeroed, page-aligned memory. The calling thread touches all of it, so that it lies near that
// thread and a step takes no page fault. Gives kResourceExhausted if the machine, the process's
// cgroup or its address space lacks the room.
absl::StatusOr<Arena> ReserveArena(int64_t bytes);

}  // namespace pipeshard
