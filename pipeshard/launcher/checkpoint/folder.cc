#include "pipeshard/launcher/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"

namespace pipeshard {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".lock";
constexpr const char* kPrefix = "step-";
constexpr const char* kPartialSuffix = ".partial";
constexpr const char* kDamagedSuffix = ".damaged";
constexpr const char* kRestartInfix = ".restart-";
constexpr const char* kProbePrefix = ".pipeshard-probe-";

std::string NameOfStep(int64_t step) {
  return absl::StrCat(kPrefix, absl::Dec(step, absl::kZeroPad8));
}

std::optional<int64_t> StepOfName(absl::string_view name) {
  int64_t step = 0;
  const bool is_ours = absl::SimpleAtoi(absl::StripPrefix(name, kPrefix), &step) && step >= 0 &&
                       name == NameOfStep(step);
  return is_ours ? std::optional(step) : std::nullopt;
}

bool IsProbe(absl::string_view name) { return absl::StartsWith(name, kProbePrefix); }

bool IsLeftover(absl::string_view name) {
  if (IsProbe(name)) return true;
  return absl::ConsumeSuffix(&name, kPartialSuffix) &&
         StepOfName(name.substr(0, name.find(kRestartInfix)));
}

absl::StatusOr<std::vector<std::string>> ListNames(const std::string& folder) {
  const FileCall call("listing", folder);
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return InvalidArgument("cannot read the folder ", folder, ": ", error.message());
  return names;
}

bool Exists(const std::string& path) {
  const FileCall call("looking for", path);
  return access(path.c_str(), F_OK) == 0;
}

// Makes the folder's entries survive a loss of power, where its file system needs that.
absl::Status Flush(const std::string& folder) {
  const FileCall call("flushing", folder);
  const Descriptor descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (descriptor.valid() && (fsync(descriptor.get()) == 0 || errno == EINVAL)) {
    return absl::OkStatus();
  }
  return absl::DataLossError(ErrnoMessage("cannot flush " + folder));
}

absl::Status Rename(const std::string& from, const std::string& to) {
  const FileCall call("renaming", from);
  if (std::rename(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
  return absl::DataLossError(ErrnoMessage(absl::StrCat("cannot rename ", from, " to ", to)));
}

absl::StatusOr<Descriptor> Lock(const std::string& folder) {
  const std::string path = absl::StrCat(folder, "/", kLockFile);
  const FileCall call("locking", path);
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.valid()) return InvalidArgument(ErrnoMessage("cannot write checkpoints to " + folder));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return InvalidArgument(ErrnoMessage("cannot lock " + path));
  return InvalidArgument("another job holds the checkpoint folder ", folder);
}

absl::Status CheckEmpty(const std::string& folder) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, ListNames(folder));
  std::erase(names, kLockFile);
  std::erase_if(names, IsProbe);
  if (names.empty()) return absl::OkStatus();
  return InvalidArgument("the checkpoint folder ", folder, " is not empty: it has '",
                         std::ranges::max(names), "'; go on with --resume, or name another folder");
}

absl::Status CreateFolders(const std::string& path) {
  const FileCall call("creating", path);
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return InvalidArgument("cannot write checkpoints to ", path, ": ", error.message());
}

}  // namespace

absl::StatusOr<std::map<int64_t, std::string>> ListCheckpoints(const std::string& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(folder));
  std::map<int64_t, std::string> paths;
  for (const std::string& name : names) {
    if (const std::optional<int64_t> step = StepOfName(name))
      paths[*step] = fs::path(folder) / name;
  }
  return paths;
}

bool IsCheckpoint(const std::string& folder) { return Exists(fs::path(folder) / kManifestFile); }

absl::Status CheckOutsideCheckpoints(const std::string& path) {
  if (!IsCheckpoint(fs::path(ResolvePath(path)).parent_path())) return absl::OkStatus();
  return InvalidArgument(path, " lies inside a checkpoint, and could overwrite or be deleted ",
                         "with it; choose another place");
}

absl::StatusOr<CheckpointFolder> CheckpointFolder::Hold(const std::string& path,
                                                        bool must_be_empty) {
  if (IsCheckpoint(path)) {
    return InvalidArgument(path, " is one checkpoint; name the folder that it is in");
  }
  RETURN_IF_ERROR(CreateFolders(path));
  // Somebody's folder of other things does not even get a lock file.
  if (must_be_empty && !Exists(fs::path(path) / kLockFile)) RETURN_IF_ERROR(CheckEmpty(path));
  ASSIGN_OR_RETURN(Descriptor lock, Lock(path));
  if (must_be_empty) RETURN_IF_ERROR(CheckEmpty(path));
  return CheckpointFolder(ResolvePath(path), std::move(lock));
}

// Closing would leave the lock with the processes that this one has forked.
CheckpointFolder::~CheckpointFolder() {
  if (lock_.valid()) flock(lock_.get(), LOCK_UN);
}

std::string CheckpointFolder::PathOf(int64_t step) const {
  return fs::path(path_) / NameOfStep(step);
}

std::string CheckpointFolder::DraftOf(int64_t step) const {
  return absl::StrCat(PathOf(step), restarts_ > 0 ? absl::StrCat(kRestartInfix, restarts_) : "",
                      kPartialSuffix);
}

absl::Status CheckpointFolder::RemoveLeftovers() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(path_));
  for (const std::string& name : names) {
    if (!IsLeftover(name)) continue;
    const std::string path = fs::path(path_) / name;
    const FileCall call("deleting", path);
    std::error_code error;
    fs::remove_all(path, error);
    if (error) {
      return absl::DataLossError(absl::StrCat("cannot delete ", path, ": ", error.message()));
    }
  }
  return absl::OkStatus();
}

// Only a reservation meets a quota, and only the count of free bytes works on every file system.
absl::StatusOr<int64_t> CheckpointFolder::CheckRoom(int64_t bytes) const {
  const FileCall call("measuring", path_);
  std::error_code error;
  const auto room = static_cast<int64_t>(fs::space(path_, error).available);
  if (error) return InvalidArgument("cannot measure the room in ", path_, ": ", error.message());
  if (room < bytes) {
    return InvalidArgument("a checkpoint takes ", FormatBytes(bytes), ", and ", path_, " has ",
                           FormatBytes(room), " free");
  }
  RETURN_IF_ERROR(AtomicFile::Create(fs::path(path_) / "checkpoint", bytes).status());
  return room;
}

absl::StatusOr<std::string> CheckpointFolder::BeginDraft(int64_t step) const {
  RETURN_IF_ERROR(RemoveLeftovers());
  std::string draft = DraftOf(step);
  RETURN_IF_ERROR(CreateFolders(draft));
  return draft;
}

absl::StatusOr<std::string> CheckpointFolder::BeginProbe() const {
  std::random_device source;
  std::string probe = absl::StrCat(path_, "/", kProbePrefix, source(), "-", source());
  RETURN_IF_ERROR(CreateFolders(probe));
  return probe;
}

absl::Status CheckpointFolder::Commit(int64_t step) const {
  const std::string draft = DraftOf(step);
  RETURN_IF_ERROR(Flush(draft));
  RETURN_IF_ERROR(Rename(draft, PathOf(step)));
  return Flush(path_);
}

absl::Status CheckpointFolder::KeepNewest(int count) const {
  ASSIGN_OR_RETURN(auto checkpoints, ListCheckpoints(path_));
  for (; std::ssize(checkpoints) > count; checkpoints.erase(checkpoints.begin())) {
    const std::string& oldest = checkpoints.begin()->second;
    RETURN_IF_ERROR(Rename(oldest, oldest + kPartialSuffix));
  }
  return RemoveLeftovers();
}

absl::StatusOr<std::string> CheckpointFolder::SetAside(const std::string& checkpoint) const {
  std::string path = checkpoint + kDamagedSuffix;
  for (int copy = 2; Exists(path); ++copy)
    path = absl::StrCat(checkpoint, kDamagedSuffix, "-", copy);
  RETURN_IF_ERROR(Rename(checkpoint, path));
  RETURN_IF_ERROR(Flush(path_));
  return path;
}

absl::StatusOr<std::vector<std::string>> CheckpointFolder::ListSetAside() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(path_));
  std::vector<std::string> paths;
  for (const std::string& name : names) {
    const size_t suffix = name.find(kDamagedSuffix);
    if (suffix != std::string::npos && StepOfName(name.substr(0, suffix)))
      paths.push_back(fs::path(path_) / name);
  }
  return paths;
}

}  // namespace pipeshard
