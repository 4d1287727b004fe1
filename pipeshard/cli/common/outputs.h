#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace pipeshard::cli {

struct NamedPath {
  std::string role;  // For messages: "--save", "the data".
  std::string path;  // Empty if it was not given.
};

// Refuses an output that is one of the inputs or another output, under any name or link.
absl::Status CheckOutputsAreDistinct(const std::vector<NamedPath>& outputs,
                                     std::vector<NamedPath> inputs,
                                     const std::vector<std::string>& model_files);

}  // namespace pipeshard::cli
