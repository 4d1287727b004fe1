#pragma once

#include <string>

#include "pipeshard/launcher/cli/commands.h"
#include "pipeshard/launcher/data_file.h"

namespace pipeshard::cli {

// What `run` and `train` share: checks the data and the outputs, launches the plan, takes the steps
// and saves the weights. `plan_path` is empty if the plan has no file.
absl::Status RunTraining(const Plan& plan, const std::string& plan_path, DataFile data,
                         const RunFlags& flags);

}  // namespace pipeshard::cli
