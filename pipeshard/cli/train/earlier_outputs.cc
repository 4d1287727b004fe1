#include "pipeshard/cli/train/earlier_outputs.h"

#include <filesystem>
#include <utility>

#include "absl/strings/str_join.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"

namespace pipeshard::cli {

absl::Status EarlierOutputs::SetAside(const std::string& path) {
  namespace fs = std::filesystem;
  const FileCall call("renaming", path);
  std::error_code error;
  if (!fs::is_regular_file(path, error) || fs::file_size(path, error) == 0) return absl::OkStatus();
  const std::string from = fs::is_symlink(path, error) ? ResolvePath(path) : path;
  const std::string to = UnusedName(from, "earlier");
  fs::rename(from, to, error);
  if (error)
    return InvalidArgument("cannot rename the earlier ", from, " to ", to, ": ", error.message());
  renamed_.push_back({from, to});
  return absl::OkStatus();
}

std::string EarlierOutputs::Keep() {
  return absl::StrJoin(std::exchange(renamed_, {}), "; ",
                       [](std::string* text, const Renamed& file) {
                         absl::StrAppend(text, "the earlier ", file.from, " is now ", file.to);
                       });
}

void EarlierOutputs::Drop() {
  for (const Renamed& file : std::exchange(renamed_, {})) {
    const FileCall call("deleting", file.to);
    std::error_code ignored;
    std::filesystem::remove(file.to, ignored);
  }
}

std::string UnusedName(const std::string& path, const std::string& tag) {
  const std::filesystem::path given(path);
  const FileCall call("looking beside", path);
  for (int number = 1;; ++number) {
    const std::string name =
        absl::StrCat(given.stem().string(), ".", tag, number > 1 ? absl::StrCat("-", number) : "",
                     given.extension().string());
    std::filesystem::path candidate = given.parent_path() / name;
    std::error_code error;
    if (!std::filesystem::exists(std::filesystem::symlink_status(candidate, error)))
      return candidate;
  }
}

}  // namespace pipeshard::cli
