#pragma once

#include <string>

namespace pipeshard {

// The `pipeshard` program that workers run: `chosen` unless it is empty, or else $PIPESHARD_WORKER,
// or else the one that was built or installed with this library.
std::string WorkerProgram(const std::string& chosen);

}  // namespace pipeshard
