#include "pipeshard/cli/common/outputs.h"

#include <filesystem>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"

namespace pipeshard::cli {
namespace {

bool AreSameFile(const std::string& a, const std::string& b) {
  std::error_code error;
  return ResolvePath(a) == ResolvePath(b) || std::filesystem::equivalent(a, b, error);
}

}  // namespace

absl::Status CheckOutputsAreDistinct(const std::vector<NamedPath>& outputs,
                                     std::vector<NamedPath> inputs,
                                     const std::vector<std::string>& model_files) {
  for (const std::string& file : model_files) inputs.push_back({"a file of the model", file});
  for (const NamedPath& output : outputs) {
    if (output.path.empty()) continue;
    for (const NamedPath& other : inputs) {
      if (!other.path.empty() && AreSameFile(output.path, other.path)) {
        return InvalidArgument(output.role, " ", output.path, " would overwrite ", other.role,
                               "; choose another name");
      }
    }
    inputs.push_back({"the file of " + output.role, output.path});
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
