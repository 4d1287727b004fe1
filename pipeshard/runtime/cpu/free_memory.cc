#include "pipeshard/runtime/cpu/free_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace pipeshard {
namespace {

using std::filesystem::path;

// The files of one version of cgroups.
struct Hierarchy {
  const char* controllers;  // As /proc/self/cgroup lists them.
  const char* mount;
  const char* limit_file;
  const char* used_key;  // In memory.stat.
};

constexpr Hierarchy kHierarchies[] = {
    {"", "sys/fs/cgroup", "memory.max", "anon"},
    {"memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"},
};

// The number that follows the word `key`, or the first word if the key is empty.
std::optional<int64_t> ReadNumber(const path& file, const std::string& key = "") {
  std::ifstream words(file);
  std::string word;
  while (word != key && words >> word) {
  }
  int64_t number = 0;
  if (words >> word && absl::SimpleAtoi(word, &number)) return number;
  return std::nullopt;
}

void ApplyLimits(const path& root, const Hierarchy& hierarchy, path group, FreeMemory& least) {
  for (;; group = group.parent_path()) {
    const path folder = root / hierarchy.mount / group.relative_path();
    const std::optional<int64_t> limit = ReadNumber(folder / hierarchy.limit_file);
    const int64_t used = ReadNumber(folder / "memory.stat", hierarchy.used_key).value_or(0);
    if (limit && *limit - used < least.bytes) {
      least = {std::max<int64_t>(*limit - used, 0), absl::StrCat("cgroup ", group.string())};
    }
    if (!group.has_relative_path()) return;
  }
}

}  // namespace

FreeMemory FindFreeMemory(const path& root) {
  FreeMemory least;
  if (const auto kibibytes = ReadNumber(root / "proc/meminfo", "MemAvailable:")) {
    least = {*kibibytes * 1024, "this machine"};
  }
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    for (const Hierarchy& hierarchy : kHierarchies) {
      if (fields.size() == 3 && fields[1] == hierarchy.controllers) {
        ApplyLimits(root, hierarchy, fields[2], least);
      }
    }
  }
  return least;
}

}  // namespace pipeshard
