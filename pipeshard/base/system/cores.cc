#include "pipeshard/base/system/cores.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "pipeshard/base/system/control_groups.h"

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
  std::optional<double> least;
  for (const ControlGroup& group : FindControlGroups("cpu", root)) {
    const std::optional<double> quota = ReadCpuQuota(group.folder);
    if (quota && (!least || *quota < *least)) least = quota;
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
