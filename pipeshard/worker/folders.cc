#include "pipeshard/worker/folders.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

namespace fs = std::filesystem;

// After a name that does not exist, ".." is resolved by spelling alone, which could hide a link.
bool IsPlainPath(const fs::path& path) {
  return path.is_absolute() && !absl::StrContains(path.native(), '\0') &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

// `resolved` has no links.
bool LiesUnder(const fs::path& resolved, const fs::path& folder) {
  std::error_code error;
  const fs::path relative = resolved.lexically_relative(fs::weakly_canonical(folder, error));
  return !error && !relative.empty() && *relative.begin() != "..";
}

}  // namespace

Folders::Folders(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders) {
    std::error_code error;
    const fs::path absolute = fs::absolute(folder, error);
    if (!folder.empty() && !error) folders_.push_back(absolute);
  }
}

bool Folders::Holds(const std::string& resolved) const {
  return std::ranges::any_of(
      folders_, [&](const std::string& folder) { return LiesUnder(resolved, folder); });
}

FileFence Folders::Fence() const {
  return FileFence([this](const std::string& place) { return Holds(place); });
}

// The answer does not tell whether something exists outside the folders.
std::string Folders::WhyForbidden(const std::string& path) const {
  if (folders_.empty()) return "the worker was given no --folder";
  if (!IsPlainPath(path)) return "a worker takes only absolute paths without '..'";
  const FileCall call("looking for", path);
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(path, error);
  if (!error && Holds(resolved)) return "";
  return "the worker cannot reach it under any --folder that it was given";
}

std::string Folders::ObjectionTo(const std::string& path) const {
  const std::string reason = WhyForbidden(path);
  return reason.empty() ? reason : absl::StrCat("cannot use ", path, ": ", reason);
}

std::string Folders::ObjectionToReading(const std::string& folder) const {
  if (std::string objection = ObjectionTo(folder); !objection.empty()) return objection;
  const FileCall call("listing", folder);
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (std::string objection = ObjectionTo(entry->path()); !objection.empty()) return objection;
  }
  return error ? absl::StrCat("cannot read the folder ", folder, ": ", error.message()) : "";
}

std::string Folders::ObjectionToSharing(const std::string& folder,
                                        const std::string& marker) const {
  const std::string path = absl::StrCat(folder, "/", marker);
  if (std::string reason = WhyForbidden(folder); !reason.empty()) return reason;
  if (std::string reason = WhyForbidden(path); !reason.empty()) return reason;
  const FileFence fence = Fence();
  if (const absl::Status opened = InputFile::Open(path).status(); !opened.ok()) {
    return absl::StrCat("the worker cannot read a file that the launcher made there: ",
                        opened.message());
  }
  const FileCall call("looking for", folder);
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    return ErrnoMessage("the worker cannot write there");
  }
  return "";
}

absl::Status CheckFoldersExist(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders) {
    const FileCall call("looking for", folder);
    std::error_code error;
    if (fs::is_directory(folder, error)) continue;
    return InvalidArgument("cannot use --folder '", folder,
                           "': ", error ? error.message() : "it is not a folder");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
