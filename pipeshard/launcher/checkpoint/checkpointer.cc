#include "pipeshard/launcher/checkpoint/checkpointer.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/checkpoint/relay.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"

namespace pipeshard {
namespace {

// A smaller checkpoint is on the disk about as soon as its snapshot would be taken.
constexpr int64_t kLeastBackgroundBytes = int64_t{8} << 20;

// A CPU's snapshot lies in the memory that the plan has left free.
std::string WhyPlanLacksRoom(const proto::Plan& plan,
                             const std::map<int, int64_t>& snapshot_bytes) {
  const std::vector<bool> has_gpus = GpuHosts(plan);
  std::map<int, int64_t> room;  // By host.
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (!place.mesh.valid() || has_gpus[place.host]) continue;
    const proto::Mesh& mesh = MeshOf(plan, place.mesh);
    if (mesh.memory_bytes() > 0) room[place.host] += mesh.memory_bytes() - DeviceBytes(mesh);
  }
  for (const auto& [host, bytes] : snapshot_bytes) {
    if (!room.contains(host) || bytes <= room[host]) continue;
    return absl::StrCat("on host ", host, " it takes ", FormatBytes(bytes),
                        ", and the plan leaves ", FormatBytes(room[host]), " free");
  }
  return "";
}

}  // namespace

absl::StatusOr<Checkpointer> Checkpointer::Open(const proto::Plan& plan,
                                                const LaunchOptions& options) {
  const CheckpointOptions& given = options.checkpoints;
  if (given.keep < 1) return InvalidArgument("at least 1 checkpoint is kept, not ", given.keep);
  ASSIGN_OR_RETURN(CheckpointContents contents, PlanCheckpoints(plan, options.seed, given));
  ASSIGN_OR_RETURN(CheckpointFolder folder, CheckpointFolder::Hold(given.folder, !given.resume));
  Checkpointer result(plan, given, std::move(contents), std::move(folder));
  RETURN_IF_ERROR(result.Survey());
  return result;
}

absl::StatusOr<Checkpointer> Checkpointer::Reopen(const proto::Plan& plan,
                                                  const LaunchOptions& options) && {
  ASSIGN_OR_RETURN(CheckpointContents contents, PlanCheckpoints(plan, options.seed, options_));
  options_.resume = true;
  folder_.RenameDrafts();
  Checkpointer result(plan, options_, std::move(contents), std::move(folder_));
  RETURN_IF_ERROR(result.Survey());
  return result;
}

absl::Status Checkpointer::Survey() {
  ASSIGN_OR_RETURN(candidates_, ListCheckpoints(folder_.path()));
  RETURN_IF_ERROR(FindCandidate());
  RETURN_IF_ERROR(folder_.RemoveLeftovers());
  return CheckRoom();
}

// The oldest checkpoint goes only once the newest is whole.
absl::Status Checkpointer::CheckRoom() {
  ASSIGN_OR_RETURN(const int64_t room, folder_.CheckRoom(contents_.bytes));
  const int64_t more = room / contents_.bytes;
  if (more + std::ssize(candidates_) <= options_.keep) {
    notes_.push_back(absl::StrCat(folder_.path(), " has room for only ",
                                  Plural(more, "more checkpoint"), " of ",
                                  FormatBytes(contents_.bytes), ", which is too little to keep ",
                                  options_.keep, " and write the next"));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::FindRelayedHosts(PhysicalMeshGroup& group) {
  ASSIGN_OR_RETURN(const auto apart, FindHostsApart(group, folder_));
  relayed_hosts_.clear();
  std::map<std::string, std::vector<int>> hosts_by_reason;
  for (const auto& [host, reason] : apart) {
    relayed_hosts_.insert(host);
    hosts_by_reason[reason].push_back(host);
  }
  for (const auto& [reason, hosts] : hosts_by_reason) {
    notes_.push_back(absl::StrCat("the checkpoints of ", hosts.size() == 1 ? "host " : "hosts ",
                                  absl::StrJoin(hosts, ", "),
                                  " go through the launcher, which is slower, because ",
                                  folder_.path(), " is not shared: ", reason));
  }
  return absl::OkStatus();
}

// Passes over those whose damage shows without reading their tiles.
absl::Status Checkpointer::FindCandidate() {
  while (!candidates_.empty()) {
    absl::Status status = ReadNewest();
    if (!absl::IsDataLoss(status)) return status;
    PassOverNewest(status);
  }
  return CheckNoneIsLost();
}

// Starting afresh would throw away a run that may yet be repaired.
absl::Status Checkpointer::CheckNoneIsLost() const {
  ASSIGN_OR_RETURN(std::vector<std::string> lost, folder_.ListSetAside());
  for (const auto& [path, damage] : damaged_) lost.push_back(absl::StrCat(path, " (", damage, ")"));
  if (lost.empty()) return absl::OkStatus();
  constexpr size_t kShown = 3;
  return InvalidArgument(
      "cannot resume, since every checkpoint is damaged: ", JoinSome(lost, kShown, "; "),
      ". Restore one from a copy or, to start again, name another folder");
}

absl::Status Checkpointer::ReadNewest() {
  ASSIGN_OR_RETURN(stored_, ReadManifest(newest()));
  RETURN_IF_ERROR(At("cannot resume from " + newest(), CheckSameRun(stored_, contents_.manifest)));
  if (stored_.step() != candidates_.rbegin()->first) {
    return absl::DataLossError(absl::StrCat("it holds step ", stored_.step()));
  }
  return CheckpointReader(newest(), stored_).CheckFiles();
}

void Checkpointer::PassOverNewest(const absl::Status& damage) {
  damaged_[newest()] = std::string(damage.message());
  candidates_.erase(std::prev(candidates_.end()));
}

absl::StatusOr<Checkpointer::Restored> Checkpointer::Restore(
    PhysicalMeshGroup& group, absl::FunctionRef<absl::Status()> create_state) {
  RETURN_IF_ERROR(FindRelayedHosts(group));
  Restored restored;
  while (!candidates_.empty()) {
    const std::vector<int> states = StatesToRestore(*plan_, stored_);
    const absl::Status status = LoadNewest(group, states);
    if (status.ok()) {
      restored = {{stored_.step(), stored_.non_finite_steps(), stored_.attachment()},
                  {states.begin(), states.end()}};
      for (const auto& number : stored_.numbers()) restored.numbers[number.name()] = number.value();
      saved_step_ = stored_.step();
      break;
    }
    if (!absl::IsDataLoss(status)) return status;
    PassOverNewest(status);
    RETURN_IF_ERROR(FindCandidate());
    RETURN_IF_ERROR(create_state());
  }
  for (const auto& [path, damage] : damaged_) {
    ASSIGN_OR_RETURN(const std::string moved, folder_.SetAside(path));
    notes_.push_back(absl::StrCat("the checkpoint ", path, " is damaged (", damage,
                                  "); it was passed over, and is now ", moved));
  }
  if (options_.resume && candidates_.empty()) {
    notes_.push_back(folder_.path() + " has no checkpoint yet, so training starts afresh");
  } else if (options_.resume && stored_.precision() != plan_->precision()) {
    notes_.push_back(absl::StrCat("the checkpoint was trained in ", stored_.precision(),
                                  ", and training goes on in ", plan_->precision()));
  }
  stored_ = {};
  return restored;
}

absl::Status Checkpointer::LoadNewest(PhysicalMeshGroup& group, const std::vector<int>& states) {
  proto::RestoreStateRequest request;
  request.set_checkpoint(newest());
  request.mutable_states()->Add(states.begin(), states.end());
  const std::unique_ptr<TaskSeries> series = group.NewSeries("reading " + newest());
  std::map<int, const proto::RestoreStateResponse*> responses;
  for (int host = 0; host < plan_->devices_per_host_size(); ++host) {
    if (relayed_hosts_.contains(host)) continue;
    responses[host] = &series->Send(host, kRestoreState, request);
  }
  RETURN_IF_ERROR(series->Wait());
  // A checkpoint that one host cannot read may yet be whole, so the launcher has the last word.
  std::set<int> hosts = relayed_hosts_;
  for (const auto& [host, response] : responses) {
    if (!response->damage().empty()) hosts.insert(host);
  }
  if (hosts.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(RelayToHosts(group, hosts, states, newest(), stored_));
  for (const auto& [host, response] : responses) {
    if (response->damage().empty()) continue;
    notes_.push_back(absl::StrCat("the launcher read the checkpoint for host ", host,
                                  ", which could not: ", response->damage()));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::StartSave(PhysicalMeshGroup& group, ModelState& state,
                                     const JobPosition& position, const Settings& numbers,
                                     bool may_go_on) {
  // Only a step changes state.
  if (saved_step_ == position.steps && IsCheckpoint(folder_.PathOf(position.steps))) {
    write_ = std::make_unique<Write>(position.steps);
    return absl::OkStatus();
  }
  const absl::StatusOr<std::string> path = folder_.BeginDraft(position.steps);
  if (!path.ok()) return StorageFailure(path.status());
  Describe(position, numbers);
  CheckpointDraft draft(*path, contents_, group, relayed_hosts_);
  // A failed write leaves other checksums than those of the files that would be linked.
  const std::string earlier = std::exchange(frozen_source_, "");
  if (!earlier.empty()) draft.LinkFrozenFiles(earlier);
  RETURN_IF_ERROR(CleanUpAfter(draft.WriteFixedFiles(state)));
  ASSIGN_OR_RETURN(const bool has_snapshots, may_go_on ? TakeSnapshots(draft) : false);
  write_ = std::make_unique<Write>(position.steps, &group.limits());
  write_->outcome =
      std::async(has_snapshots ? std::launch::async : std::launch::deferred, &Checkpointer::Finish,
                 this, std::move(draft), has_snapshots ? &write_->is_abandoned : nullptr);
  return absl::OkStatus();
}

void Checkpointer::Describe(const JobPosition& position, const Settings& numbers) {
  contents_.manifest.set_step(position.steps);
  contents_.manifest.set_non_finite_steps(position.non_finite_steps);
  contents_.manifest.set_attachment(position.attachment);
  contents_.manifest.clear_numbers();
  for (const auto& [name, value] : numbers) {
    proto::Manifest::Number& number = *contents_.manifest.add_numbers();
    number.set_name(name);
    number.set_value(value);
  }
}

absl::StatusOr<bool> Checkpointer::TakeSnapshots(CheckpointDraft& draft) {
  int64_t bytes = 0;
  for (const auto& [host, own] : contents_.snapshot_bytes) bytes += own;
  if (bytes < kLeastBackgroundBytes) return false;
  std::string why_not = WhyPlanLacksRoom(*plan_, contents_.snapshot_bytes);
  if (why_not.empty()) {
    ASSIGN_OR_RETURN(why_not, draft.TakeSnapshots());
  }
  if (!why_not.empty() && !std::exchange(has_told_of_waiting_, true)) {
    warning_ = "steps wait for their checkpoints, since no snapshot fits: " + why_not;
  }
  return why_not.empty();
}

absl::Status Checkpointer::Finish(CheckpointDraft draft, const std::atomic<bool>* abandoned) {
  RETURN_IF_ERROR(CleanUpAfter(draft.WriteRest(abandoned)));
  RETURN_IF_ERROR(CleanUpAfter(StorageFailure(folder_.Commit(contents_.manifest.step()))));
  saved_step_ = contents_.manifest.step();
  frozen_source_ = folder_.PathOf(*saved_step_);
  if (contents_.manifest.non_finite_steps() == 0) folder_.KeepNewest(options_.keep).IgnoreError();
  return absl::OkStatus();
}

// What cannot be deleted now is tried again at the next save.
absl::Status Checkpointer::CleanUpAfter(absl::Status status) const {
  if (absl::IsDataLoss(status)) folder_.RemoveLeftovers().IgnoreError();
  return status;
}

std::optional<int64_t> Checkpointer::open_step() const {
  return write_ == nullptr ? std::nullopt : std::optional(write_->step);
}

bool Checkpointer::IsWriting() const {
  return write_ != nullptr && write_->outcome.valid() &&
         write_->outcome.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
}

absl::StatusOr<SavedCheckpoint> Checkpointer::EndSave(bool abandons) {
  const std::unique_ptr<Write> write = std::move(write_);
  if (write->outcome.valid()) {
    do {
      if (abandons || write->limits->cancelled()) write->is_abandoned = true;
    } while (write->outcome.wait_for(kWatchInterval) == std::future_status::timeout);
    RETURN_IF_ERROR(write->outcome.get());
  }
  return SavedCheckpoint{write->step, folder_.PathOf(write->step)};
}

void Checkpointer::NoteWritten(const std::set<int>& states) {
  const auto changes = [&](int state) { return ChangesInSteps(plan_->state(state)); };
  if (!std::ranges::all_of(states, changes)) frozen_source_.clear();
}

}  // namespace pipeshard
