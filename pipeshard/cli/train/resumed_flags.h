#pragma once

#include <CLI/CLI.hpp>

#include "pipeshard/cli/common/command_flags.h"

namespace pipeshard::cli {

// For a command that has been parsed into `flags`. Has its checkpoints record the flags that shape
// training and, if it resumes, gives it those of the checkpoint that it leaves out. Throws as
// parsing does.
void CarryFlagsOver(CLI::App& command, RunFlags& flags);

}  // namespace pipeshard::cli
