// What the checkpoints of a job hold, who writes it, and whether the job can use another's.
#pragma once

#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"
#include "pipeshard/proto/checkpoint.pb.h"

namespace pipeshard {

// One file of each checkpoint.
struct CheckpointFile {
  // Weights that no device holds are written by the launcher.
  static constexpr int kLauncher = -1;
  struct Tile {
    int state = 0;
    int position = 0;  // Of the device that writes it, in the state's first location.
    int tensor = 0;    // Its place in the manifest.
    int tile = 0;
  };

  int host = kLauncher;
  bool is_frozen = false;  // No step changes it, so later checkpoints link to it.
  std::vector<Tile> tiles = {};
};

struct CheckpointContents {
  proto::Manifest manifest;               // Its step and its checksums are 0.
  std::vector<CheckpointFile> files;      // As in the manifest.
  int64_t bytes = 0;                      // Of a whole checkpoint, or a little more.
  std::map<int, int64_t> snapshot_bytes;  // By host: of its file that is not frozen.
};

// Of the hosts with a copy of a tile, the one with the least to write so far gets it.
absl::StatusOr<CheckpointContents> PlanCheckpoints(const proto::Plan& plan, uint32_t seed,
                                                   const CheckpointOptions& options);

// One for each of the file's tiles.
std::vector<TileEntry> EntriesOf(const proto::Manifest& manifest, const CheckpointFile& file);

// Refuses the checkpoint of another run, and names the differences.
absl::Status CheckSameRun(const proto::Manifest& stored, const proto::Manifest& own);

// The states that devices hold, and that a checkpoint of the same run has.
std::vector<int> StatesToRestore(const proto::Plan& plan, const proto::Manifest& stored);

}  // namespace pipeshard
