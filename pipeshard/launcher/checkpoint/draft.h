// One checkpoint, from its empty folder to its commit. kDataLoss is a failure of the storage, and
// any other error one of the workers.
#pragma once

#include <atomic>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/launcher/checkpoint/contents.h"

namespace pipeshard {

class ModelState;
class PhysicalMeshGroup;

// The place was fine at the launch, so its loss is a failure of the run and not bad input.
absl::Status StorageFailure(const absl::Status& status);

class CheckpointDraft {
 public:
  // It notes the checksums in `contents`. All three must outlive it.
  CheckpointDraft(std::string path, CheckpointContents& contents, PhysicalMeshGroup& group,
                  const std::set<int>& relayed_hosts);

  // Links the frozen files of an earlier checkpoint of these contents, where it can.
  void LinkFrozenFiles(const std::string& earlier);
  // Writes the files that no snapshot holds. The devices must be idle, here and in the next.
  absl::Status WriteFixedFiles(ModelState& state);
  // Returns why a host could not take one, or nothing.
  absl::StatusOr<std::string> TakeSnapshots();
  // Writes the other files and the manifest. With `abandoned`, which ends it, they come from the
  // snapshots, and any thread may call it.
  absl::Status WriteRest(const std::atomic<bool>* abandoned);

 private:
  std::string PathOf(int file) const;
  absl::Status WriteHostFiles(const std::set<int>& files, const std::atomic<bool>* abandoned);
  absl::Status WriteOwnFile(int file, ModelState& state);
  absl::Status TakeChecksums(int file, absl::Span<const uint64_t> checksums);

  std::string path_;
  CheckpointContents& contents_;
  PhysicalMeshGroup& group_;
  const std::set<int>& relayed_hosts_;
  std::set<int> missing_;  // Files.
};

}  // namespace pipeshard
