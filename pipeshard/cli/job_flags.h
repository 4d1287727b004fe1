// The program's flags for hardware, layout and launching, for a face that has its own model and
// data.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/cli/common/command_flags.h"
#include "pipeshard/cli/common/worker_choice.h"

namespace pipeshard::cli {

struct JobFlags {
  CompileFlags compile;
  RunFlags run;
  WorkerFlags workers;
};

// Each word is as on the command line, such as "--mesh=2x4".
absl::StatusOr<JobFlags> ParseJobFlags(std::vector<std::string> words);

}  // namespace pipeshard::cli
