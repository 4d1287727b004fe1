#include "pipeshard/launcher/checkpoint/checkpointer.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/checkpoint/relay.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"

namespace pipeshard {
namespace {

// The place was fine at the launch, so its loss is a failure of the run and not bad input.
absl::Status StorageFailure(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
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

absl::StatusOr<std::string> Checkpointer::Save(PhysicalMeshGroup& group, ModelState& state,
                                               const JobPosition& position,
                                               const Settings& numbers) {
  // Only a step changes state.
  const std::string path = folder_.PathOf(position.steps);
  if (saved_step_ == position.steps && IsCheckpoint(path)) return path;
  const absl::StatusOr<std::string> draft = folder_.BeginDraft(position.steps);
  if (!draft.ok()) return StorageFailure(draft.status());
  contents_.manifest.set_step(position.steps);
  contents_.manifest.set_non_finite_steps(position.non_finite_steps);
  contents_.manifest.set_attachment(position.attachment);
  contents_.manifest.clear_numbers();
  for (const auto& [name, value] : numbers) {
    proto::Manifest::Number& number = *contents_.manifest.add_numbers();
    number.set_name(name);
    number.set_value(value);
  }
  absl::Status status = WriteFiles(*draft, group, state);
  if (status.ok()) status = StorageFailure(WriteManifest(*draft, contents_.manifest));
  if (status.ok()) status = StorageFailure(folder_.Commit(position.steps));
  // What cannot be deleted now is tried again at the next save.
  if (absl::IsDataLoss(status)) folder_.RemoveLeftovers().IgnoreError();
  RETURN_IF_ERROR(status);
  saved_step_ = position.steps;
  if (position.non_finite_steps == 0) folder_.KeepNewest(options_.keep).IgnoreError();
  return path;
}

absl::Status Checkpointer::WriteFiles(const std::string& draft, PhysicalMeshGroup& group,
                                      ModelState& state) {
  const std::unique_ptr<TaskSeries> series = group.NewSeries("writing a checkpoint");
  std::map<int, const proto::SaveTilesResponse*> responses;  // By file.
  std::vector<int> own_files;
  for (int file = 0; file < std::ssize(contents_.files); ++file) {
    const auto& [host, tiles] = contents_.files[file];
    if (host == CheckpointFile::kLauncher || relayed_hosts_.contains(host)) {
      own_files.push_back(file);
      continue;
    }
    proto::SaveTilesRequest request;
    request.set_path(absl::StrCat(draft, "/", contents_.manifest.files(file)));
    for (const CheckpointFile::Tile& tile : tiles) {
      proto::SaveTilesRequest::Tile& asked = *request.add_tiles();
      asked.set_state(tile.state);
      asked.set_position(tile.position);
    }
    responses[file] = &series->Send(host, contents_.manifest.files(file), kSaveTiles, request);
  }
  RETURN_IF_ERROR(series->Wait());
  for (const auto& [file, response] : responses) {
    if (!response->failure().empty()) return absl::DataLossError(response->failure());
    RETURN_IF_ERROR(TakeChecksums(file, response->checksums()));
  }
  for (const int file : own_files) {
    RETURN_IF_ERROR(contents_.files[file].host == CheckpointFile::kLauncher
                        ? StorageFailure(WriteOwnFile(draft, file, state))
                        : WriteRelayedFile(draft, file, group));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::WriteRelayedFile(const std::string& draft, int file,
                                            PhysicalMeshGroup& group) {
  const std::string path = absl::StrCat(draft, "/", contents_.manifest.files(file));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums,
                   RelayToFile(group, contents_.manifest, contents_.files[file], path));
  return TakeChecksums(file, checksums);
}

absl::Status Checkpointer::WriteOwnFile(const std::string& draft, int file, ModelState& state) {
  const std::vector<CheckpointFile::Tile>& tiles = contents_.files[file].tiles;
  const std::vector<TileEntry> entries = EntriesOf(contents_.manifest, contents_.files[file]);
  const auto read = [&](int index, Interval elements) -> absl::StatusOr<Tensor> {
    ASSIGN_OR_RETURN(const Tensor values, state.FirstValues({tiles[index].state, elements}));
    return values.As(entries[index].type.dtype);
  };
  const std::string path = absl::StrCat(draft, "/", contents_.manifest.files(file));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, WriteTileFile(path, entries, read));
  return TakeChecksums(file, checksums);
}

absl::Status Checkpointer::TakeChecksums(int file, absl::Span<const uint64_t> checksums) {
  for (const CheckpointFile::Tile& tile : contents_.files[file].tiles) {
    auto& own = *contents_.manifest.mutable_tensors(tile.tensor)
                     ->mutable_tiles(tile.tile)
                     ->mutable_checksums();
    if (std::ssize(checksums) < own.size()) {
      return absl::InternalError("a worker wrote only part of " + contents_.manifest.files(file));
    }
    std::copy_n(checksums.begin(), own.size(), own.begin());
    checksums.remove_prefix(own.size());
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
