// A folder of checkpoints. Each is a folder named for its step, which gets that name only when it
// is whole and loses it before any of it is deleted. Entries with other names are never touched.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/file.h"

namespace pipeshard {

// The paths of the checkpoints in a folder, by step.
absl::StatusOr<std::map<int64_t, std::string>> ListCheckpoints(const std::string& folder);

// Whether the folder is one checkpoint, and not a folder of them.
bool IsCheckpoint(const std::string& folder);
// Refuses to write a file into a checkpoint.
absl::Status CheckOutsideCheckpoints(const std::string& path);

class CheckpointFolder {
 public:
  // Creates the folder if need be, and keeps other jobs out of it for as long as the result lives.
  static absl::StatusOr<CheckpointFolder> Hold(const std::string& path, bool must_be_empty);

  CheckpointFolder(CheckpointFolder&&) = default;
  CheckpointFolder& operator=(CheckpointFolder&&) = default;
  ~CheckpointFolder();

  const std::string& path() const { return path_; }
  std::string PathOf(int64_t step) const;

  // Gives later drafts other names, so that a replaced worker which wakes up cannot write into one.
  void RenameDrafts() { ++restarts_; }

  // Deletes what an interrupted save, deletion or probe has left.
  absl::Status RemoveLeftovers() const;
  // Refuses a folder that cannot take a checkpoint of that size. Returns its free bytes.
  absl::StatusOr<int64_t> CheckRoom(int64_t bytes) const;

  // Returns an empty folder to write the checkpoint in.
  absl::StatusOr<std::string> BeginDraft(int64_t step) const;
  // Returns an empty folder that is made as a draft is, under a name that no host has seen.
  absl::StatusOr<std::string> BeginProbe() const;
  absl::Status Commit(int64_t step) const;
  absl::Status KeepNewest(int count) const;
  // Gives a damaged checkpoint a name under which it is neither used nor deleted, and returns that.
  absl::StatusOr<std::string> SetAside(const std::string& checkpoint) const;
  absl::StatusOr<std::vector<std::string>> ListSetAside() const;

 private:
  CheckpointFolder(std::string path, Descriptor lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::string DraftOf(int64_t step) const;

  std::string path_;
  int restarts_ = 0;
  Descriptor lock_;
};

}  // namespace pipeshard
