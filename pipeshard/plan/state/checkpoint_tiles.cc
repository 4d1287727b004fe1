#include "pipeshard/plan/state/checkpoint_tiles.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

using proto::Manifest;

constexpr int64_t kPieceBytes = 32 * kChecksumBytes;

// Calls `visit` with the elements of each piece of a tensor.
absl::Status ForEachPiece(const TensorType& type, absl::FunctionRef<absl::Status(Interval)> visit) {
  const int64_t count = NumElements(type.shape);
  const int64_t step = kPieceBytes / SizeOf(type.dtype);
  for (int64_t begin = 0; begin < count; begin += step) {
    RETURN_IF_ERROR(visit({begin, std::min(count, begin + step)}));
  }
  return absl::OkStatus();
}

uint64_t ChecksumAt(absl::Span<const std::byte> bytes, int64_t offset) {
  return Fingerprint(AsText(bytes.subspan(offset, kChecksumBytes)));
}

absl::StatusOr<StoredTensors> ReadHeader(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  absl::StatusOr<StoredTensors> header = ReadSafetensorsHeader(file);
  if (!header.ok()) return absl::DataLossError(header.status().message());
  return header;
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> WriteTileFile(const std::string& path,
                                                    const std::vector<TileEntry>& tiles,
                                                    TileSource source) {
  std::map<std::string, TensorType> types;
  for (const TileEntry& tile : tiles) types[tile.key] = tile.type;
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(path, types));
  std::vector<uint64_t> checksums;
  for (int index = 0; index < std::ssize(tiles); ++index) {
    const auto write = [&](Interval elements) -> absl::Status {
      ASSIGN_OR_RETURN(const Tensor piece, source(index, elements));
      for (int64_t at = 0; at < std::ssize(piece.bytes()); at += kChecksumBytes) {
        checksums.push_back(ChecksumAt(piece.bytes(), at));
      }
      return writer.Write(tiles[index].key, elements.begin, piece);
    };
    RETURN_IF_ERROR(ForEachPiece(tiles[index].type, write));
  }
  RETURN_IF_ERROR(writer.Commit());
  return checksums;
}

absl::Status CheckpointReader::CheckFiles() {
  for (const Manifest::Tensor& tensor : manifest_.tensors()) {
    for (const Manifest::Tile& tile : tensor.tiles()) {
      const absl::Status status = OffsetOf(tile, EntryOf(tensor, tile)).status();
      if (!status.ok()) return absl::DataLossError(status.message());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::Read(const Manifest::Tensor& tensor, const TileRanges& ranges,
                                    Sink sink) {
  for (const Manifest::Tile& tile : tensor.tiles()) {
    if (RangesOf(tensor, tile) == ranges) return Copy(tensor, tile, sink);
  }
  return Assemble(tensor, StateTile(TypeInCheckpoint(tensor), ranges), sink);
}

absl::Status CheckpointReader::Copy(const Manifest::Tensor& tensor, const Manifest::Tile& tile,
                                    Sink sink) {
  const TensorType type = EntryOf(tensor, tile).type;
  return ForEachPiece(type, [&](Interval elements) {
    Tensor piece(TensorType{type.dtype, {elements.size()}});
    RETURN_IF_ERROR(ReadStored(tensor, tile, elements.begin * SizeOf(type.dtype), piece.bytes()));
    return sink(elements.begin, piece);
  });
}

// Any range of the whole tensor meets each tile in one range of that tile.
absl::Status CheckpointReader::Assemble(const Manifest::Tensor& tensor, const StateTile& wanted,
                                        Sink sink) {
  const TensorType type = TypeInCheckpoint(tensor);
  const int64_t element_bytes = SizeOf(type.dtype);
  std::vector<std::byte> whole(std::min(type.bytes(), kPieceBytes));
  std::vector<std::byte> share;
  return ForEachPiece(type, [&](Interval elements) {
    const Interval target = wanted.BytesOf(elements);
    if (target.size() == 0) return absl::OkStatus();
    for (const Manifest::Tile& tile : tensor.tiles()) {
      const StateTile stored(type, RangesOf(tensor, tile));
      if (!wanted.Meets(stored, elements)) continue;
      const Interval source = stored.BytesOf(elements);
      share.resize(source.size());
      RETURN_IF_ERROR(ReadStored(tensor, tile, source.begin, absl::MakeSpan(share)));
      stored.Paste(elements, share, absl::MakeSpan(whole));
    }
    Tensor piece(TensorType{type.dtype, {target.size() / element_bytes}});
    wanted.Cut(elements, whole, piece.bytes());
    return sink(target.begin / element_bytes, piece);
  });
}

std::string CheckpointReader::PathOf(const Manifest::Tile& tile) const {
  return absl::StrCat(checkpoint_, "/", manifest_.files(tile.file()));
}

absl::StatusOr<int64_t> CheckpointReader::OffsetOf(const Manifest::Tile& tile,
                                                   const TileEntry& entry) {
  if (!headers_.contains(tile.file())) {
    ASSIGN_OR_RETURN(headers_[tile.file()], ReadHeader(PathOf(tile)));
  }
  const StoredTensors& header = headers_.at(tile.file());
  const auto stored = header.find(entry.key);
  if (stored == header.end() || stored->second.type != entry.type) {
    return absl::DataLossError(
        absl::StrCat(PathOf(tile), " lacks '", entry.key, "' as ", entry.type.ToString()));
  }
  return stored->second.offset;
}

// The file is opened each time, since a checkpoint may have more files than a process may hold.
absl::Status CheckpointReader::ReadStored(const Manifest::Tensor& tensor,
                                          const Manifest::Tile& tile, int64_t offset,
                                          absl::Span<std::byte> target) {
  const TileEntry entry = EntryOf(tensor, tile);
  ASSIGN_OR_RETURN(const int64_t start, OffsetOf(tile, entry));
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(PathOf(tile)));
  const int64_t begin = offset / kChecksumBytes * kChecksumBytes;
  const int64_t end =
      std::min(entry.type.bytes(), RoundUp(offset + std::ssize(target), kChecksumBytes));
  ASSIGN_OR_RETURN(const std::string blocks, file.Read(start + begin, end - begin));
  for (int64_t at = begin; at < end; at += kChecksumBytes) {
    const auto block = static_cast<int>(at / kChecksumBytes);
    if (ChecksumAt(AsBytes(blocks), at - begin) != tile.checksums(block)) {
      return absl::DataLossError(
          absl::StrCat(file.path(), ": '", entry.key, "' fails its checksum"));
    }
  }
  std::ranges::copy(AsBytes(blocks).subspan(offset - begin, target.size()), target.begin());
  return absl::OkStatus();
}

}  // namespace pipeshard
