#include "pipeshard/worker/checkpoint_calls.h"

#include <map>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"

namespace pipeshard {
namespace {

// The host's copies of each tile of a state, so that it reads a tile once.
using Copies = std::map<TileRanges, std::vector<TileId>>;

Copies CopiesOn(int host, const proto::Plan& plan, const std::vector<DevicePlace>& places,
                int state) {
  Copies copies;
  for (int location = 0; location < plan.state(state).locations_size(); ++location) {
    const proto::Location& at = plan.state(state).locations(location);
    const proto::Mesh& mesh = plan.meshes(at.mesh());
    for (int position = 0; position < mesh.devices_size(); ++position) {
      if (places[mesh.devices(position)].host != host) continue;
      copies[RangesOf(at, PlaceIn(mesh, position))].push_back({state, location, position});
    }
  }
  return copies;
}

absl::Status WriteCopies(Executor& executor, const std::vector<TileId>& copies,
                         int64_t first_element, const Tensor& piece) {
  const Tensor values = piece.As(ToDType(executor.plan().state(copies.front().state).type()));
  for (const TileId& copy : copies) {
    RETURN_IF_ERROR(
        executor.WriteState(copy, first_element * SizeOf(values.dtype()), values.bytes()));
  }
  return absl::OkStatus();
}

absl::Status Restore(Executor& executor, int host, const proto::RestoreStateRequest& request,
                     OnPiece on_piece) {
  const proto::Plan& plan = executor.plan();
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  ASSIGN_OR_RETURN(const proto::Manifest manifest, ReadManifest(request.checkpoint()));
  std::map<std::string, const proto::Manifest::Tensor*> tensors;
  for (const auto& tensor : manifest.tensors()) tensors[tensor.name()] = &tensor;
  CheckpointReader reader(request.checkpoint(), manifest);
  for (const int index : request.states()) {
    if (index < 0 || index >= plan.state_size())
      return InvalidArgument("there is no state ", index);
    const proto::State& state = plan.state(index);
    const proto::Manifest::Tensor* tensor = tensors[state.name()];
    if (tensor == nullptr || ShapeOf(*tensor) != ShapeOf(state)) {
      return InvalidArgument(request.checkpoint(), " lacks '", state.name(), "' as ",
                             TypeOf(state).ToString());
    }
    for (const auto& tile : CopiesOn(host, plan, places, index)) {
      const auto write = [&](int64_t first_element, const Tensor& piece) {
        RETURN_IF_ERROR(on_piece());
        return WriteCopies(executor, tile.second, first_element, piece);
      };
      RETURN_IF_ERROR(reader.Read(*tensor, tile.first, write));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<TileEntry>> EntriesOfTiles(const Executor& executor,
                                                      const proto::SaveTilesRequest& request) {
  std::vector<TileEntry> entries;
  for (const proto::SaveTilesRequest::Tile& tile : request.tiles()) {
    RETURN_IF_ERROR(
        executor.CheckStateRange({.state = tile.state(), .position = tile.position()}, 0, 0));
    const proto::State& state = executor.plan().state(tile.state());
    const proto::Location& at = state.locations(0);
    const MeshPlace place = PlaceIn(executor.plan().meshes(at.mesh()), tile.position());
    entries.emplace_back(state.name(), TypeOf(state), RangesOf(at, place));
  }
  return entries;
}

absl::Status SaveHostTiles(const Executor& executor, const proto::SaveTilesRequest& request,
                           TileReader read_tile, OnPiece on_piece,
                           proto::SaveTilesResponse& response) {
  ASSIGN_OR_RETURN(const std::vector<TileEntry> entries, EntriesOfTiles(executor, request));
  const auto read = [&](int index, Interval elements) -> absl::StatusOr<Tensor> {
    RETURN_IF_ERROR(on_piece());
    const proto::SaveTilesRequest::Tile& tile = request.tiles(index);
    Tensor piece(TensorType{entries[index].type.dtype, {elements.size()}});
    RETURN_IF_ERROR(read_tile({.state = tile.state(), .position = tile.position()},
                              elements.begin * SizeOf(piece.dtype()), piece.bytes()));
    return piece;
  };
  const auto checksums = WriteTileFile(request.path(), entries, read);
  if (checksums.ok()) {
    response.mutable_checksums()->Add(checksums->begin(), checksums->end());
  } else {
    response.set_failure(std::string(checksums.status().message()));
  }
  return request.reads_snapshot() ? absl::OkStatus() : executor.error();
}

absl::Status RestoreHostTiles(Executor& executor, int host,
                              const proto::RestoreStateRequest& request, OnPiece on_piece,
                              proto::RestoreStateResponse& response) {
  absl::Status status = Restore(executor, host, request, on_piece);
  if (!absl::IsDataLoss(status)) return status;
  response.set_damage(std::string(status.message()));
  return absl::OkStatus();
}

}  // namespace pipeshard
