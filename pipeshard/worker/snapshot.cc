#include "pipeshard/worker/snapshot.h"

#include <algorithm>

#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/base/units.h"

namespace pipeshard {

absl::Status Snapshot::Take(Executor& executor, const proto::SaveTilesRequest& request,
                            OnPiece on_piece) {
  const std::lock_guard lock(mutex_);
  tiles_.clear();
  ASSIGN_OR_RETURN(const std::vector<TileEntry> entries, EntriesOfTiles(executor, request));
  int64_t bytes = 0;
  for (const TileEntry& entry : entries) bytes += entry.type.bytes();
  RETURN_IF_ERROR(Reserve(bytes));
  Interval place;
  for (int i = 0; i < request.tiles_size(); ++i) {
    RETURN_IF_ERROR(on_piece());
    const TileId tile = {.state = request.tiles(i).state(),
                         .position = request.tiles(i).position()};
    place = {place.end, place.end + entries[i].type.bytes()};
    RETURN_IF_ERROR(
        executor.ReadState(tile, 0, absl::MakeSpan(memory_.get() + place.begin, place.size())));
    tiles_[{tile.state, tile.position}] = place;
  }
  return absl::OkStatus();
}

// It leaves as much again to the other processes of the machine.
absl::Status Snapshot::Reserve(int64_t bytes) {
  if (memory_ != nullptr && memory_.get_deleter().bytes >= static_cast<size_t>(bytes))
    return absl::OkStatus();
  memory_.reset();
  if (const FreeMemory room = FindFreeMemory(); bytes > room.bytes / 2) {
    return absl::ResourceExhaustedError(absl::StrCat("it takes ", FormatBytes(bytes), ", and ",
                                                     room.owner, " has ", FormatBytes(room.bytes),
                                                     " free"));
  }
  ASSIGN_OR_RETURN(memory_, ReserveArena(bytes));
  return absl::OkStatus();
}

absl::Status Snapshot::Read(const TileId& tile, int64_t offset, absl::Span<std::byte> bytes) const {
  const std::lock_guard lock(mutex_);
  const auto place = tiles_.find({tile.state, tile.position});
  if (place == tiles_.end() || offset < 0 || offset > place->second.size() - std::ssize(bytes))
    return InvalidArgument("the snapshot lacks those bytes of state ", tile.state);
  std::copy_n(memory_.get() + place->second.begin + offset, bytes.size(), bytes.begin());
  return absl::OkStatus();
}

void Snapshot::Release() {
  const std::lock_guard lock(mutex_);
  tiles_.clear();
  memory_.reset();
}

}  // namespace pipeshard
