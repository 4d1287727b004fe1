#pragma once

#include <sched.h>

namespace pipeshard {

// The cores that this process may run on.
inline int UsableCores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : 1;
}

}  // namespace pipeshard
