// Saves a job's checkpoints, and restores its state from the newest whole one.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/launcher/checkpoint/contents.h"
#include "pipeshard/launcher/checkpoint/folder.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard {

class ModelState;
class PhysicalMeshGroup;

// How far a job has come.
struct JobPosition {
  int64_t steps = 0;
  int non_finite_steps = 0;     // The latest ones in a row.
  std::string attachment = {};  // Of the checkpoint that it came from, or is to become.
};

class Checkpointer {
 public:
  struct Restored {
    JobPosition position;
    std::set<int> states;
    Settings numbers;
  };

  // Takes hold of the folder, and checks all that needs no worker. `plan` must outlive the result.
  static absl::StatusOr<Checkpointer> Open(const proto::Plan& plan, const LaunchOptions& options);
  // The same, for a job that restarts: it passes the folder on without letting go of it, to resume.
  absl::StatusOr<Checkpointer> Reopen(const proto::Plan& plan, const LaunchOptions& options) &&;

  // Learns which workers share the folder, and fills the devices' state from the newest whole
  // checkpoint, if there is one. `create_state` is called to undo what a damaged one has written.
  // Only once, before any Save.
  absl::StatusOr<Restored> Restore(PhysicalMeshGroup& group,
                                   absl::FunctionRef<absl::Status()> create_state);

  // Returns the checkpoint's path. kDataLoss is a failure of the storage, and any other error one
  // of the workers.
  absl::StatusOr<std::string> Save(PhysicalMeshGroup& group, ModelState& state,
                                   const JobPosition& position, const Settings& numbers);

  const std::vector<std::string>& notes() const { return notes_; }

 private:
  Checkpointer(const proto::Plan& plan, CheckpointOptions options, CheckpointContents contents,
               CheckpointFolder folder)
      : plan_(&plan),
        options_(std::move(options)),
        contents_(std::move(contents)),
        folder_(std::move(folder)) {}

  absl::Status Survey();
  const std::string& newest() const { return candidates_.rbegin()->second; }
  absl::Status CheckRoom();
  absl::Status FindRelayedHosts(PhysicalMeshGroup& group);
  absl::Status FindCandidate();
  absl::Status CheckNoneIsLost() const;
  absl::Status ReadNewest();
  void PassOverNewest(const absl::Status& damage);
  absl::Status LoadNewest(PhysicalMeshGroup& group, const std::vector<int>& states);
  absl::Status WriteOwnFile(const std::string& draft, int file, ModelState& state);
  absl::Status WriteRelayedFile(const std::string& draft, int file, PhysicalMeshGroup& group);
  absl::Status WriteFiles(const std::string& draft, PhysicalMeshGroup& group, ModelState& state);
  absl::Status TakeChecksums(int file, absl::Span<const uint64_t> checksums);

  const proto::Plan* plan_;
  CheckpointOptions options_;
  CheckpointContents contents_;
  CheckpointFolder folder_;
  std::map<int64_t, std::string> candidates_;   // To resume from, by step.
  proto::Manifest stored_;                      // That of the newest of them.
  std::map<std::string, std::string> damaged_;  // What is wrong, by path.
  std::set<int> relayed_hosts_;                 // Those that do not share the folder.
  std::optional<int64_t> saved_step_;
  std::vector<std::string> notes_;
};

}  // namespace pipeshard
