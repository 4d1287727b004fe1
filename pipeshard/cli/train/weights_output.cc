#include "pipeshard/cli/train/weights_output.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/strip.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/train/earlier_outputs.h"
#include "pipeshard/launcher/checkpoint/settings.h"
#include "pipeshard/launcher/tensors/model_state.h"

namespace pipeshard::cli {
namespace {

// One that only this user can read. Empty if none can be made.
std::string NewTemporaryFolder() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "pipeshard-XXXXXX";
  return !error && mkdtemp(name.data()) != nullptr ? name : "";
}

}  // namespace

absl::Status WeightsOutput::Reserve(const proto::Plan& plan) {
  if (flags_.save.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(reservation_, SafetensorsWriter::Create(
                                     flags_.save, SavedTypes(plan, flags_.saved_type,
                                                             HasGivenWeights(flags_.launch))));
  return absl::OkStatus();
}

absl::Status WeightsOutput::SaveSpare(Job& job) {
  if (spare_step_ >= job.steps() && access(spare_path_.c_str(), F_OK) == 0) return absl::OkStatus();
  const auto save_as = [&](const std::filesystem::path& wanted) -> absl::Status {
    const std::string path = UnusedName(wanted, absl::StrCat("step-", job.steps()));
    RETURN_IF_ERROR(job.SaveWeights(path));
    DropSpare();
    spare_path_ = path;
    spare_step_ = job.steps();
    return absl::OkStatus();
  };
  const std::string folder_of_checkpoints = ResolvePath(flags_.launch.checkpoints.folder);
  const std::filesystem::path wanted =
      flags_.save.empty()
          ? absl::StrCat(absl::StripSuffix(folder_of_checkpoints, "/"), ".safetensors")
          : flags_.save;
  absl::Status status = save_as(wanted);
  if (status.ok() || !job.failure().ok()) return status;
  if (save_as(wanted.filename()).ok()) return absl::OkStatus();
  const std::filesystem::path folder = NewTemporaryFolder();
  if (folder.empty()) return status;
  if (save_as(folder / wanted.filename()).ok()) return absl::OkStatus();
  std::error_code ignored;
  std::filesystem::remove(folder, ignored);
  return status;
}

void WeightsOutput::DropSpare() {
  if (!std::exchange(spare_step_, std::nullopt)) return;
  const FileCall call("deleting", spare_path_);
  std::error_code ignored;
  std::filesystem::remove(spare_path_, ignored);
}

std::string WeightsOutput::DescribeSpare() const {
  return absl::StrCat("the weights of step ", spare_step_.value_or(0), " are saved in ",
                      spare_path_, "; --weights starts from them");
}

}  // namespace pipeshard::cli
