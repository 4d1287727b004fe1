// Writes and reads the tiles of a checkpoint, a few megabytes at a time.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/safetensors.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"

namespace pipeshard {

// Gives some elements of the tile with that index, flat and in its entry's type.
using TileSource = absl::FunctionRef<absl::StatusOr<Tensor>(int tile, Interval elements)>;

// Writes and flushes a safetensors file. Returns the checksums of one tile after another.
absl::StatusOr<std::vector<uint64_t>> WriteTileFile(const std::string& path,
                                                    const std::vector<TileEntry>& tiles,
                                                    TileSource source);

// It passes on no byte that has not matched its checksum. Damage is reported as kDataLoss.
class CheckpointReader {
 public:
  // Takes some elements of a tile, flat, from `first_element` on.
  using Sink = absl::FunctionRef<absl::Status(int64_t first_element, const Tensor& piece)>;

  // `manifest` must outlive the reader.
  CheckpointReader(std::string checkpoint, const proto::Manifest& manifest)
      : checkpoint_(std::move(checkpoint)), manifest_(manifest) {}

  // Whether every tile is there at its full size. It reads only the files' headers.
  absl::Status CheckFiles();

  // Passes a tile of a tensor to `sink`, however the checkpoint splits that tensor. It reads only
  // the stored tiles that overlap it.
  absl::Status Read(const proto::Manifest::Tensor& tensor, const TileRanges& ranges, Sink sink);

 private:
  std::string PathOf(const proto::Manifest::Tile& tile) const;
  absl::StatusOr<int64_t> OffsetOf(const proto::Manifest::Tile& tile, const TileEntry& entry);
  absl::Status ReadStored(const proto::Manifest::Tensor& tensor, const proto::Manifest::Tile& tile,
                          int64_t offset, absl::Span<std::byte> target);
  absl::Status Copy(const proto::Manifest::Tensor& tensor, const proto::Manifest::Tile& tile,
                    Sink sink);
  absl::Status Assemble(const proto::Manifest::Tensor& tensor, const StateTile& wanted, Sink sink);

  std::string checkpoint_;
  const proto::Manifest& manifest_;
  std::map<int, StoredTensors> headers_;  // By file.
};

}  // namespace pipeshard
