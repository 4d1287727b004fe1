#include "pipeshard/base/system/control_groups.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_split.h"

namespace pipeshard {

std::vector<ControlGroup> FindControlGroups(const std::string& controller,
                                            const std::filesystem::path& root) {
  std::vector<ControlGroup> groups;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    // "NUMBER:CONTROLLERS:PATH", where version 2 names no controller.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const int version = fields[1].empty() ? 2 : 1;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (version == 1 && std::ranges::count(controllers, controller) == 0) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (version == 1 ? controller : "");
    for (std::filesystem::path group = fields[2];; group = group.parent_path()) {
      groups.push_back({group.string(), mount / group.relative_path(), version});
      if (!group.has_relative_path()) break;
    }
  }
  return groups;
}

}  // namespace pipeshard
