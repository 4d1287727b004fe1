// One host's process in `pipeshard bench`, and what it and its parent agree on.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "pipeshard/cli/bench/flags.h"

namespace pipeshard::cli {

// "HOST ADDRESS": the number of the host that this process is, and where the ranks meet.
inline constexpr const char* kBenchHostVariable = "PIPESHARD_BENCH_HOST";

// Runs a thread for each device. For each size it prints one line: the median seconds of its
// slowest rank, or else an error. It then waits for the parent to end it, so that no peer misses
// it.
[[noreturn]] void RunBenchHost(const BenchFlags& flags, const std::string& assignment);

}  // namespace pipeshard::cli
