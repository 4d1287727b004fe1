#include "pipeshard/base/system/free_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pipeshard/base/system/control_groups.h"

namespace pipeshard {
namespace {

using std::filesystem::path;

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

}  // namespace

FreeMemory FindFreeMemory(const path& root) {
  FreeMemory least;
  if (const auto kibibytes = ReadNumber(root / "proc/meminfo", "MemAvailable:")) {
    least = {*kibibytes * 1024, "this machine"};
  }
  for (const auto& [name, folder, version] : FindControlGroups("memory", root)) {
    const auto limit = ReadNumber(folder / (version == 1 ? "memory.limit_in_bytes" : "memory.max"));
    const int64_t used =
        ReadNumber(folder / "memory.stat", version == 1 ? "total_rss" : "anon").value_or(0);
    if (limit && *limit - used < least.bytes) {
      least = {std::max<int64_t>(*limit - used, 0), absl::StrCat("cgroup ", name)};
    }
  }
  return least;
}

}  // namespace pipeshard
