// The manifest of a checkpoint: its file, and the tiles that it lists.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/state/state_tile.h"
#include "pipeshard/proto/checkpoint.pb.h"

namespace pipeshard {

inline constexpr const char* kManifestFile = "manifest";
inline constexpr int64_t kMaxManifestBytes = int64_t{256} << 20;
// How much of a tile one checksum covers. It is part of the format.
inline constexpr int64_t kChecksumBytes = int64_t{256} << 10;

// A manifest that this returns is well formed, as the functions below expect. The error is
// kInvalidArgument for one of a later release, and otherwise kDataLoss.
absl::StatusOr<proto::Manifest> ReadManifest(const std::string& checkpoint);
absl::Status WriteManifest(const std::string& checkpoint, const proto::Manifest& manifest);

TensorType TypeInCheckpoint(const proto::Manifest::Tensor& tensor);
TileRanges RangesOf(const proto::Manifest::Tensor& tensor, const proto::Manifest::Tile& tile);

// A tile as a tensor of a safetensors file.
struct TileEntry {
  // The tile has those ranges of the tensor called `name`.
  TileEntry(const std::string& name, const TensorType& whole, const TileRanges& ranges);

  int64_t checksums() const;

  std::string key;
  TensorType type;
};

TileEntry EntryOf(const proto::Manifest::Tensor& tensor, const proto::Manifest::Tile& tile);

}  // namespace pipeshard
