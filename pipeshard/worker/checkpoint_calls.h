// Moves a host's tiles between its devices and a checkpoint. The devices must be idle.
#pragma once

#include "absl/functional/function_ref.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/executor/executor.h"

namespace pipeshard {

// Is called for each piece of a few megabytes. Its error ends the work.
using OnPiece = absl::FunctionRef<absl::Status()>;

absl::Status SaveHostTiles(Executor& executor, const proto::SaveTilesRequest& request,
                           OnPiece on_piece, proto::SaveTilesResponse& response);

absl::Status RestoreHostTiles(Executor& executor, int host,
                              const proto::RestoreStateRequest& request, OnPiece on_piece,
                              proto::RestoreStateResponse& response);

}  // namespace pipeshard
