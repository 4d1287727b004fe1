#include "pipeshard/launcher/checkpoint/draft.h"

#include <unistd.h>

#include <algorithm>

#include "pipeshard/base/file_call.h"
#include "pipeshard/launcher/checkpoint/relay.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"

namespace pipeshard {
namespace {

proto::SaveTilesRequest RequestFor(const CheckpointFile& file) {
  proto::SaveTilesRequest request;
  for (const CheckpointFile::Tile& tile : file.tiles) {
    proto::SaveTilesRequest::Tile& asked = *request.add_tiles();
    asked.set_state(tile.state);
    asked.set_position(tile.position);
  }
  return request;
}

}  // namespace

absl::Status StorageFailure(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
}

CheckpointDraft::CheckpointDraft(std::string path, CheckpointContents& contents,
                                 PhysicalMeshGroup& group, const std::set<int>& relayed_hosts)
    : path_(std::move(path)), contents_(contents), group_(group), relayed_hosts_(relayed_hosts) {
  for (int file = 0; file < std::ssize(contents.files); ++file) missing_.insert(file);
}

std::string CheckpointDraft::PathOf(int file) const {
  return absl::StrCat(path_, "/", contents_.manifest.files(file));
}

void CheckpointDraft::LinkFrozenFiles(const std::string& earlier) {
  std::erase_if(missing_, [&](int file) {
    if (!contents_.files[file].is_frozen) return false;
    const std::string source = absl::StrCat(earlier, "/", contents_.manifest.files(file));
    const FileCall call("linking", source);
    return link(source.c_str(), PathOf(file).c_str()) == 0;
  });
}

absl::Status CheckpointDraft::WriteFixedFiles(ModelState& state) {
  std::set<int> of_hosts;
  for (const int file : std::set(missing_)) {
    if (contents_.files[file].host == CheckpointFile::kLauncher) {
      RETURN_IF_ERROR(StorageFailure(WriteOwnFile(file, state)));
    } else if (contents_.files[file].is_frozen) {
      of_hosts.insert(file);
    }
  }
  return WriteHostFiles(of_hosts, /*abandoned=*/nullptr);
}

absl::StatusOr<std::string> CheckpointDraft::TakeSnapshots() {
  const std::unique_ptr<TaskSeries> series = group_.NewSeries("taking a snapshot");
  std::map<int, const proto::SaveTilesResponse*> responses;  // By host.
  for (const int index : missing_) {
    const CheckpointFile& file = contents_.files[index];
    responses[file.host] = &series->Send(file.host, kTakeSnapshot, RequestFor(file));
  }
  RETURN_IF_ERROR(series->Wait());
  for (const auto& [host, response] : responses) {
    if (!response->failure().empty())
      return absl::StrCat("on host ", host, " ", response->failure());
  }
  return "";
}

absl::Status CheckpointDraft::WriteRest(const std::atomic<bool>* abandoned) {
  RETURN_IF_ERROR(WriteHostFiles(std::set(missing_), abandoned));
  return StorageFailure(WriteManifest(path_, contents_.manifest));
}

absl::Status CheckpointDraft::WriteHostFiles(const std::set<int>& files,
                                             const std::atomic<bool>* abandoned) {
  const std::unique_ptr<TaskSeries> series = group_.NewSeries("writing a checkpoint", abandoned);
  std::map<int, const proto::SaveTilesResponse*> responses;  // By file.
  for (const int file : files) {
    const int host = contents_.files[file].host;
    if (relayed_hosts_.contains(host)) continue;
    proto::SaveTilesRequest request = RequestFor(contents_.files[file]);
    request.set_path(PathOf(file));
    request.set_reads_snapshot(abandoned != nullptr);
    responses[file] = &series->Send(host, contents_.manifest.files(file), kSaveTiles, request);
  }
  RETURN_IF_ERROR(series->Wait());
  for (const auto& [file, response] : responses) {
    if (!response->failure().empty()) return absl::DataLossError(response->failure());
    RETURN_IF_ERROR(TakeChecksums(file, response->checksums()));
  }
  for (const int file : files) {
    if (responses.contains(file)) continue;
    ASSIGN_OR_RETURN(
        const std::vector<uint64_t> checksums,
        RelayToFile(group_, contents_.manifest, contents_.files[file], PathOf(file), abandoned));
    RETURN_IF_ERROR(TakeChecksums(file, checksums));
  }
  return absl::OkStatus();
}

absl::Status CheckpointDraft::WriteOwnFile(int file, ModelState& state) {
  const std::vector<CheckpointFile::Tile>& tiles = contents_.files[file].tiles;
  const std::vector<TileEntry> entries = EntriesOf(contents_.manifest, contents_.files[file]);
  const auto read = [&](int index, Interval elements) -> absl::StatusOr<Tensor> {
    ASSIGN_OR_RETURN(const Tensor values, state.FirstValues({tiles[index].state, elements}));
    return values.As(entries[index].type.dtype);
  };
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums,
                   WriteTileFile(PathOf(file), entries, read));
  return TakeChecksums(file, checksums);
}

absl::Status CheckpointDraft::TakeChecksums(int file, absl::Span<const uint64_t> checksums) {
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
  missing_.erase(file);
  return absl::OkStatus();
}

}  // namespace pipeshard
