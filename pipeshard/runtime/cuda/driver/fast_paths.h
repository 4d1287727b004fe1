// Switches by which a test compares each fast path with the plain one.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_split.h"

namespace pipeshard::cuda {

// False if $PIPESHARD_CUDA_WITHOUT, a list with commas, names the path. docs/gpu-testing.md has the
// names.
inline bool UsesFastPath(absl::string_view name) {
  const char* const list = std::getenv("PIPESHARD_CUDA_WITHOUT");
  const std::vector<absl::string_view> names = absl::StrSplit(list == nullptr ? "" : list, ',');
  return std::ranges::count(names, name) == 0;
}

}  // namespace pipeshard::cuda
