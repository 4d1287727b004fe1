#pragma once

#include <vector>

#include "pipeshard/cli/common/command_flags.h"
#include "pipeshard/launcher/data/file.h"

namespace pipeshard::cli {

// What `run` and `train` share: checks the data and the outputs, launches the plan, takes the steps
// and saves the weights. `plan_path` is empty unless the plan was read from a file.
absl::Status RunTraining(const Plan& plan, const std::string& plan_path,
                         std::vector<DataFile> files, const RunFlags& flags);

}  // namespace pipeshard::cli
