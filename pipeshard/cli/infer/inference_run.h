#pragma once

#include <vector>

#include "pipeshard/cli/common/command_flags.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/launcher/data/file.h"

namespace pipeshard::cli {

// Launches a plan of inference, and streams the outputs of every row to a file. `source` is a file
// that the plan was made from.
absl::Status RunInference(const Plan& plan, const NamedPath& source, std::vector<DataFile> data,
                          const InferFlags& flags);

}  // namespace pipeshard::cli
