#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace pipeshard::cli {

// The kinds of file that are costly to make again.
enum class FileKind { kOther, kTensors, kPlan, kModel };

struct NamedPath {
  std::string role;                  // For messages: "--save", "the data".
  std::string path;                  // Empty if it was not given.
  FileKind kind = FileKind::kOther;  // Of an output.
};

// Refuses an output that is one of the inputs or another output, under any name or link. Also one
// that lies in a checkpoint, or that would replace a costly file with one of another kind.
absl::Status CheckOutputsAreDistinct(const std::vector<NamedPath>& outputs,
                                     std::vector<NamedPath> inputs,
                                     const std::vector<std::string>& model_files);

}  // namespace pipeshard::cli
