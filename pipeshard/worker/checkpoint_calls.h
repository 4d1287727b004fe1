// Moves a host's tiles between its devices and a checkpoint.
#pragma once

#include "absl/functional/function_ref.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/executor/executor.h"

namespace pipeshard {

// Is called for each piece of a few megabytes. Its error ends the work.
using OnPiece = absl::FunctionRef<absl::Status()>;

using TileReader =
    absl::FunctionRef<absl::Status(const TileId&, int64_t offset, absl::Span<std::byte> bytes)>;

// It refuses a tile that the host lacks.
absl::StatusOr<std::vector<TileEntry>> EntriesOfTiles(const Executor& executor,
                                                      const proto::SaveTilesRequest& request);

absl::Status SaveHostTiles(const Executor& executor, const proto::SaveTilesRequest& request,
                           TileReader read_tile, OnPiece on_piece,
                           proto::SaveTilesResponse& response);

// The devices must be idle.
absl::Status RestoreHostTiles(Executor& executor, int host,
                              const proto::RestoreStateRequest& request, OnPiece on_piece,
                              proto::RestoreStateResponse& response);

}  // namespace pipeshard
