// Saves a job's checkpoints, and restores its state from the newest whole one.
#pragma once

#include <future>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/launcher/checkpoint/contents.h"
#include "pipeshard/launcher/checkpoint/draft.h"
#include "pipeshard/launcher/checkpoint/folder.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/process/waits.h"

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

  // A save has two halves. kDataLoss is a failure of the storage, and any other error one of the
  // workers. With `may_go_on` it takes snapshots if it can, and a thread writes them meanwhile.
  // Until the save has ended, only the next three may be called, and the object must stay in place.
  absl::Status StartSave(PhysicalMeshGroup& group, ModelState& state, const JobPosition& position,
                         const Settings& numbers, bool may_go_on);
  std::optional<int64_t> open_step() const;
  // Whether that thread is at work. If not, the devices must stay idle until the end.
  bool IsWriting() const;
  absl::StatusOr<SavedCheckpoint> EndSave(bool abandons);

  // For state that the job's owner has overwritten.
  void NoteWritten(const std::set<int>& states);
  // Empty if there is none.
  std::string TakeWarning() { return std::exchange(warning_, ""); }
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  struct Write {
    explicit Write(int64_t of_step, const WaitLimits* of_job = nullptr)
        : step(of_step), limits(of_job) {}

    int64_t step;
    const WaitLimits* limits;
    std::atomic<bool> is_abandoned = false;
    std::future<absl::Status> outcome;  // Invalid if the checkpoint was there already.
  };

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
  void Describe(const JobPosition& position, const Settings& numbers);
  absl::StatusOr<bool> TakeSnapshots(CheckpointDraft& draft);
  absl::Status Finish(CheckpointDraft draft, const std::atomic<bool>* abandoned);
  absl::Status CleanUpAfter(absl::Status status) const;

  const proto::Plan* plan_;
  CheckpointOptions options_;
  CheckpointContents contents_;
  CheckpointFolder folder_;
  std::map<int64_t, std::string> candidates_;   // To resume from, by step.
  proto::Manifest stored_;                      // That of the newest of them.
  std::map<std::string, std::string> damaged_;  // What is wrong, by path.
  std::set<int> relayed_hosts_;                 // Those that do not share the folder.
  std::optional<int64_t> saved_step_;
  std::string frozen_source_;  // A checkpoint whose frozen files the next one may link.
  std::vector<std::string> notes_;
  std::string warning_;
  bool has_told_of_waiting_ = false;
  std::unique_ptr<Write> write_;
};

}  // namespace pipeshard
