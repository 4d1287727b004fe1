#include "pipeshard/plan/state/checkpoint_manifest.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

using proto::Manifest;

// The file is this, a hash of all that follows it, the version, and the message. So a damaged
// version is not taken for a later one.
constexpr absl::string_view kManifestMagic = "PSHDCKPT";
constexpr uint64_t kManifestVersion = 1;
constexpr int64_t kMaxStep = int64_t{1} << 53;

std::string Encode(uint64_t number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

uint64_t TakeNumber(absl::string_view& bytes) {
  uint64_t number = 0;
  std::memcpy(&number, bytes.data(), sizeof(number));
  bytes.remove_prefix(sizeof(number));
  return number;
}

bool HasValidSplits(const Manifest::Tensor& tensor) {
  if (tensor.splits_size() > kMaxMeshAxes) return false;
  proto::State state;
  *state.mutable_shape() = tensor.shape();
  proto::Location location;
  for (const Manifest::Split& split : tensor.splits()) {
    proto::Location::Factor& factor = *location.add_factors();
    factor.set_dim(split.dim());
    factor.set_inner(split.inner());
    factor.mutable_tiles()->set_size(split.size());
    factor.mutable_tiles()->set_axes(OnlyAxis(location.factors_size() - 1));
  }
  return CheckFactors(state, location).ok();
}

// Whether the ranges of each split divide it, and every combination of them is one tile.
bool HoldsEachElementOnce(const Manifest::Tensor& tensor) {
  if (NumElements(tensor.shape()) == 0) return tensor.tiles().empty();
  std::vector<std::set<Interval>> ranges(tensor.splits_size());
  std::set<TileRanges> tiles;
  for (const Manifest::Tile& tile : tensor.tiles()) {
    if (tile.begins_size() != tensor.splits_size() || tile.ends_size() != tensor.splits_size() ||
        !tiles.insert(RangesOf(tensor, tile)).second) {
      return false;
    }
    for (int i = 0; i < tensor.splits_size(); ++i) ranges[i].insert({tile.begins(i), tile.ends(i)});
  }
  size_t combinations = 1;
  for (int i = 0; i < tensor.splits_size(); ++i) {
    int64_t end = 0;
    for (const Interval& range : ranges[i]) {
      if (range.begin != end || range.end <= end) return false;
      end = range.end;
    }
    if (end != tensor.splits(i).size()) return false;
    combinations *= ranges[i].size();
  }
  return tiles.size() == combinations;
}

bool IsWellFormed(const Manifest::Tensor& tensor, int files) {
  const auto is_stored = [&](const Manifest::Tile& tile) {
    return tile.file() >= 0 && tile.file() < files &&
           tile.checksums_size() == EntryOf(tensor, tile).checksums();
  };
  return DTypeFromCode(tensor.type()) &&
         (tensor.saved_type().empty() || DTypeFromCode(tensor.saved_type())) &&
         CheckShape(tensor.shape()).ok() && HasValidSplits(tensor) &&
         HoldsEachElementOnce(tensor) && std::ranges::all_of(tensor.tiles(), is_stored);
}

absl::Status Check(const Manifest& manifest) {
  if (manifest.step() < 0 || manifest.step() > kMaxStep) {
    return absl::DataLossError(absl::StrCat("its step is ", manifest.step()));
  }
  for (const std::string& file : manifest.files()) {
    if (absl::StrContains(file, '/')) {
      return absl::DataLossError(absl::StrCat("it names '", file, "', outside its folder"));
    }
  }
  std::set<absl::string_view> names;
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    if (!names.insert(tensor.name()).second || !IsWellFormed(tensor, manifest.files_size())) {
      return absl::DataLossError(absl::StrCat("its entry for '", tensor.name(), "' is malformed"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Manifest> Parse(absl::string_view bytes) {
  const absl::Status damaged = absl::DataLossError("it is truncated or fails its checksum");
  if (!absl::ConsumePrefix(&bytes, kManifestMagic) || bytes.size() < 2 * sizeof(uint64_t))
    return damaged;
  if (const uint64_t hash = TakeNumber(bytes); hash != Fingerprint(bytes)) return damaged;
  if (const uint64_t version = TakeNumber(bytes); version != kManifestVersion) {
    return InvalidArgument("the checkpoint has format version ", version,
                           ", and this release reads ", kManifestVersion, "; upgrade Pipeshard");
  }
  Manifest manifest;
  if (!manifest.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return damaged;
  RETURN_IF_ERROR(Check(manifest));
  return manifest;
}

}  // namespace

absl::StatusOr<Manifest> ReadManifest(const std::string& checkpoint) {
  const std::string path = absl::StrCat(checkpoint, "/", kManifestFile);
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok()) return absl::DataLossError(file.status().message());
  if (file->size() > kMaxManifestBytes) {
    return absl::DataLossError(
        absl::StrCat(path, " is larger than a manifest may be: ", FormatBytes(kMaxManifestBytes)));
  }
  ASSIGN_OR_RETURN(const std::string bytes, file->Read(0, file->size()));
  return At(path, Parse(bytes));
}

absl::Status WriteManifest(const std::string& checkpoint, const Manifest& manifest) {
  const std::string body = Encode(kManifestVersion) + manifest.SerializeAsString();
  return WriteFileAtomically(absl::StrCat(checkpoint, "/", kManifestFile),
                             absl::StrCat(kManifestMagic, Encode(Fingerprint(body)), body));
}

TensorType TypeInCheckpoint(const Manifest::Tensor& tensor) {
  return {DTypeFromCode(tensor.type()).value(), ShapeOf(tensor)};
}

TileRanges RangesOf(const Manifest::Tensor& tensor, const Manifest::Tile& tile) {
  TileRanges ranges;
  for (const Manifest::Split& split : tensor.splits()) {
    const auto i = static_cast<int>(ranges.size());
    ranges.push_back({split.dim(), split.size(), split.inner(), {tile.begins(i), tile.ends(i)}});
  }
  return ranges;
}

TileEntry::TileEntry(const std::string& name, const TensorType& whole, const TileRanges& ranges)
    : type(whole) {
  Shape first(whole.shape.size());
  for (const FactorRange& range : ranges) {
    first[range.dim] += range.held.begin * range.inner;
    type.shape[range.dim] = type.shape[range.dim] / range.size * range.held.size();
  }
  key = name + ShapeToString(first);
}

int64_t TileEntry::checksums() const { return CeilDiv(type.bytes(), kChecksumBytes); }

TileEntry EntryOf(const Manifest::Tensor& tensor, const Manifest::Tile& tile) {
  return {tensor.name(), TypeInCheckpoint(tensor), RangesOf(tensor, tile)};
}

}  // namespace pipeshard
