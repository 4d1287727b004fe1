#include "pipeshard/base/cores.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/str_split.h"

namespace pipeshard {
namespace {

// A group without a quota has "max" or -1 in its place.
std::optional<double> ReadCpuQuota(const std::filesystem::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> FindCpuQuota(const std::string& root) {
  using std::filesystem::path;
  std::optional<double> least;
  std::ifstream groups(path(root) / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // "NUMBER:CONTROLLERS:PATH", where version 2 names no controller.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && std::ranges::count(controllers, "cpu") == 0) continue;
    const path mount = path(root) / "sys/fs/cgroup" / (fields[1].empty() ? "" : "cpu");
    // A group is also bound by the groups above it.
    for (path group = path(fields[2]).relative_path();; group = group.parent_path()) {
      const std::optional<double> quota = ReadCpuQuota(mount / group);
      if (quota && (!least || *quota < *least)) least = quota;
      if (group.empty()) break;
    }
  }
  return least;
}

int AllowedCores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : 1;
}

void KeepThreadOnCore(int index) {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof(set), &set) != 0) return;
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set) && seen++ != index) CPU_CLR(core, &set);
  }
  sched_setaffinity(0, sizeof(set), &set);
}

int UsableCores() {
  const double cores = AllowedCores();
  return static_cast<int>(std::clamp(FindCpuQuota().value_or(cores), 1.0, cores));
}

}  // namespace pipeshard
