#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

namespace pipeshard {

struct FreeMemory {
  bool is_known() const { return !owner.empty(); }

  int64_t bytes = std::numeric_limits<int64_t>::max();
  std::string owner;  // "this machine" or "cgroup /a/b".
};

// What this process can still fill without swapping: the least that the machine and its cgroups
// leave. Caches of files count as free. `root` is the folder that holds proc/ and sys/.
FreeMemory FindFreeMemory(const std::filesystem::path& root = "/");

}  // namespace pipeshard
