#pragma once

#include "pipeshard/cli/bench/flags.h"

namespace pipeshard::cli {

absl::Status BenchCommand(const BenchFlags& flags);

}  // namespace pipeshard::cli
