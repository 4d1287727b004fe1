#pragma once

#include <vector>

#include "pipeshard/cli/common/command_flags.h"
#include "pipeshard/launcher/data/file.h"

namespace pipeshard::cli {

// Launches a plan of inference, and streams the outputs of every row to a file.
absl::Status RunInference(const Plan& plan, std::vector<DataFile> data, const InferFlags& flags);

}  // namespace pipeshard::cli
