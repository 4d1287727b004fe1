#pragma once

#include <vector>

#include "pipeshard/cli/common/command_flags.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/launcher/data/file.h"

namespace pipeshard::cli {

// What `run` and `train` share: checks the data and the outputs, launches the plan, takes the steps
// and saves the weights. `source` is a file that the plan was read or made from.
absl::Status RunTraining(const Plan& plan, const NamedPath& source, std::vector<DataFile> files,
                         const RunFlags& flags);

}  // namespace pipeshard::cli
