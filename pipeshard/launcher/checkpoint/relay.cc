#include "pipeshard/launcher/checkpoint/relay.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"

namespace pipeshard {
namespace {

using StatePiece = proto::StatePieces::Piece;

constexpr const char* kMarkerFile = "marker";

absl::StatusOr<Tensor> FetchPiece(PhysicalMeshGroup& group, int host,
                                  const CheckpointFile::Tile& tile, Interval elements,
                                  const std::atomic<bool>* abandoned) {
  const proto::State& state = group.plan().state(tile.state);
  Tensor values(TensorType{ToDType(state.type()), {elements.size()}});
  proto::StatePieces request;
  request.set_reads_snapshot(abandoned != nullptr);
  StatePiece& piece = *request.add_pieces();
  piece.set_state(tile.state);
  piece.add_positions(tile.position);
  piece.set_offset(elements.begin * SizeOf(values.dtype()));
  piece.set_bytes(std::ssize(values.bytes()));
  const std::unique_ptr<TaskSeries> series = group.NewSeries("writing a checkpoint", abandoned);
  const proto::StatePieces& response =
      series->Send(host, absl::StrCat("'", state.name(), "'"), kReadState, request);
  RETURN_IF_ERROR(series->Wait());
  if (response.pieces_size() != 1 || std::ssize(response.pieces(0).data()) != piece.bytes()) {
    return absl::InternalError(
        absl::StrCat("host ", host, " sent only part of '", state.name(), "'"));
  }
  std::ranges::copy(AsBytes(response.pieces(0).data()), values.bytes().begin());
  return values;
}

// Gathers pieces for the workers, so that a small tile does not cost a round trip.
class PieceSender {
 public:
  PieceSender(PhysicalMeshGroup& group, std::string name) : group_(group), name_(std::move(name)) {}

  absl::Status Add(int host, StatePiece piece) {
    constexpr size_t kGatheredBytes = size_t{8} << 20;
    bytes_ += piece.data().size();
    *requests_[host].add_pieces() = std::move(piece);
    return bytes_ < kGatheredBytes ? absl::OkStatus() : Flush();
  }

  absl::Status Flush() {
    const std::unique_ptr<TaskSeries> series = group_.NewSeries(name_);
    for (const auto& [host, request] : requests_) series->Send(host, kWriteState, request);
    requests_.clear();
    bytes_ = 0;
    return series->Wait();
  }

 private:
  PhysicalMeshGroup& group_;
  std::string name_;
  std::map<int, proto::StatePieces> requests_;  // By host.
  size_t bytes_ = 0;
};

// For one tile: by host, a piece that names the devices with a copy, and has no data.
using TileHolders = std::map<int, StatePiece>;

std::map<TileRanges, TileHolders> TilesOn(const std::set<int>& hosts,
                                          const PhysicalMeshGroup& group, int state, int location) {
  const proto::Location& at = group.plan().state(state).locations(location);
  const proto::Mesh& mesh = group.plan().meshes(at.mesh());
  std::map<TileRanges, TileHolders> tiles;
  for (int position = 0; position < mesh.devices_size(); ++position) {
    const int host = group.mesh(MeshId(at.mesh())).hosts()[position];
    if (!hosts.contains(host)) continue;
    StatePiece& piece = tiles[RangesOf(at, PlaceIn(mesh, position))][host];
    piece.set_state(state);
    piece.set_location(location);
    piece.add_positions(position);
  }
  return tiles;
}

absl::Status SendToHolders(const TileHolders& holders, int64_t first_element, const Tensor& values,
                           PieceSender& sender) {
  for (const auto& [host, heading] : holders) {
    StatePiece piece = heading;
    piece.set_offset(first_element * SizeOf(values.dtype()));
    piece.set_data(values.bytes().data(), values.bytes().size());
    RETURN_IF_ERROR(sender.Add(host, std::move(piece)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::map<int, std::string>> FindHostsApart(PhysicalMeshGroup& group,
                                                          const CheckpointFolder& folder) {
  ASSIGN_OR_RETURN(const std::string probe, folder.BeginProbe());
  const absl::Cleanup remove_probe = [&] { folder.RemoveLeftovers().IgnoreError(); };
  RETURN_IF_ERROR(WriteFileAtomically(absl::StrCat(probe, "/", kMarkerFile), ""));
  proto::CheckFolderRequest request;
  request.set_folder(probe);
  request.set_marker(kMarkerFile);
  const std::unique_ptr<TaskSeries> series = group.NewSeries("checking " + folder.path());
  std::vector<const proto::CheckFolderResponse*> responses(group.plan().devices_per_host_size());
  for (int host = 0; host < std::ssize(responses); ++host) {
    responses[host] = &series->Send(host, kCheckFolder, request);
  }
  RETURN_IF_ERROR(series->Wait());
  std::map<int, std::string> apart;
  for (int host = 0; host < std::ssize(responses); ++host) {
    if (!responses[host]->objection().empty()) apart[host] = responses[host]->objection();
  }
  return apart;
}

absl::StatusOr<std::vector<uint64_t>> RelayToFile(PhysicalMeshGroup& group,
                                                  const proto::Manifest& manifest,
                                                  const CheckpointFile& file,
                                                  const std::string& path,
                                                  const std::atomic<bool>* abandoned) {
  absl::Status fetched;
  const auto fetch = [&](int index, Interval elements) {
    absl::StatusOr<Tensor> piece =
        FetchPiece(group, file.host, file.tiles[index], elements, abandoned);
    fetched = piece.status();
    return piece;
  };
  auto checksums = WriteTileFile(path, EntriesOf(manifest, file), fetch);
  if (checksums.ok() || !fetched.ok()) return checksums;
  return absl::DataLossError(checksums.status().message());
}

absl::Status RelayToHosts(PhysicalMeshGroup& group, const std::set<int>& hosts,
                          const std::vector<int>& states, const std::string& checkpoint,
                          const proto::Manifest& manifest) {
  std::map<std::string, const proto::Manifest::Tensor*> tensors;
  for (const auto& tensor : manifest.tensors()) tensors[tensor.name()] = &tensor;
  CheckpointReader reader(checkpoint, manifest);
  PieceSender sender(group, "reading " + checkpoint);
  for (const int index : states) {
    const proto::State& state = group.plan().state(index);
    for (int location = 0; location < state.locations_size(); ++location) {
      for (const auto& tile : TilesOn(hosts, group, index, location)) {
        const auto send = [&](int64_t first_element, const Tensor& piece) {
          return SendToHolders(tile.second, first_element, piece.As(ToDType(state.type())), sender);
        };
        RETURN_IF_ERROR(reader.Read(*tensors.at(state.name()), tile.first, send));
      }
    }
  }
  return sender.Flush();
}

}  // namespace pipeshard
