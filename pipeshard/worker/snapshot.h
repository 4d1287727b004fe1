#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/cpu/arena.h"
#include "pipeshard/runtime/executor/executor.h"
#include "pipeshard/worker/checkpoint_calls.h"

namespace pipeshard {

// A copy of some tiles in the host's memory, from which a checkpoint is written while the devices
// go on. The memory serves the next copy too. Thread-safe.
class Snapshot {
 public:
  // The devices must be idle. kResourceExhausted says that the host lacks the memory.
  absl::Status Take(Executor& executor, const proto::SaveTilesRequest& request, OnPiece on_piece);
  absl::Status Read(const TileId& tile, int64_t offset, absl::Span<std::byte> bytes) const;
  void Release();

 private:
  absl::Status Reserve(int64_t bytes);

  mutable std::mutex mutex_;
  Arena memory_;
  std::map<std::pair<int, int>, Interval> tiles_;  // By state and position.
};

}  // namespace pipeshard
