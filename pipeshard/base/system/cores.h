#pragma once

#include <optional>
#include <string>

namespace pipeshard {

// The cores that the calling thread may run on.
int AllowedCores();

// Binds the calling thread to one of those, counted from 0. If it cannot, only speed is lost.
void KeepThreadOnCore(int index);

// The cores that this process can keep busy: those that it may run on, or fewer if a control group
// limits its time.
int UsableCores();

// The least CPU quota of this process's control groups, of version 1 or 2, in cores. `root` is
// where proc/ and sys/ lie.
std::optional<double> FindCpuQuota(const std::string& root = "/");

}  // namespace pipeshard
