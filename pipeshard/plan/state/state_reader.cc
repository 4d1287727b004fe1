#include "pipeshard/plan/state/state_reader.h"

#include <algorithm>
#include <filesystem>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

TensorType StoredType(const proto::State& state) {
  return {DTypeFromCode(state.stored_type()).value_or(ToDType(state.type())), ShapeOf(state)};
}

absl::Status CheckDataFileName(const std::string& name) {
  const std::filesystem::path path(name);
  if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
    return InvalidArgument("external data '", name, "' lies outside the model's folder; put the ",
                           "file, or a link to it, beside the model");
  }
  return absl::OkStatus();
}

std::string StateReader::PathOf(const proto::State& state) const {
  const std::string& name = state.file_range().file();
  return name.empty() ? model_path_
                      : std::filesystem::path(model_path_).replace_filename(name).string();
}

absl::StatusOr<const InputFile*> StateReader::Open(const proto::State& state) {
  constexpr size_t kMaxOpenFiles = 64;  // A model may have a file for each tensor.
  RETURN_IF_ERROR(CheckDataFileName(state.file_range().file()));
  const std::string path = PathOf(state);
  if (!files_.contains(path)) {
    if (files_.size() == kMaxOpenFiles) files_.clear();
    ASSIGN_OR_RETURN(InputFile file,
                     At(absl::StrCat("weight '", state.name(), "'"), InputFile::Open(path)));
    files_.emplace(path, std::move(file));
  }
  return &files_.at(path);
}

absl::Status StateReader::Check(const proto::State& state) {
  if (!state.has_file_range()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const InputFile* file, Open(state));
  if (StoredType(state).bytes() > file->size() - state.file_range().offset()) {
    return InvalidArgument(file->path(), " is truncated: it ends before the end of '", state.name(),
                           "'");
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> StateReader::Read(const proto::State& state, Interval elements) {
  const DType dtype = state.has_literal() ? ToDType(state.type()) : StoredType(state).dtype;
  Tensor piece(TensorType{dtype, {elements.size()}});
  const int64_t skipped = elements.begin * SizeOf(dtype);
  if (state.has_literal()) {
    std::ranges::copy(AsBytes(state.literal()).subspan(skipped, piece.bytes().size()),
                      piece.bytes().begin());
    return piece;
  }
  RETURN_IF_ERROR(Check(state));
  ASSIGN_OR_RETURN(const InputFile* file, Open(state));
  RETURN_IF_ERROR(file->Read(state.file_range().offset() + skipped, piece.bytes()));
  return piece;
}

absl::StatusOr<uint64_t> StateReader::SampleFingerprint(const proto::State& state) {
  constexpr int64_t kPlaces = 4;
  const int64_t count = NumElements(state.shape());
  const int64_t length = std::min<int64_t>(count, 256);
  std::string sample;
  for (int64_t place = 0; place < kPlaces; ++place) {
    const int64_t begin = (count - length) * place / (kPlaces - 1);
    ASSIGN_OR_RETURN(const Tensor piece, Read(state, {begin, begin + length}));
    absl::StrAppend(&sample, AsText(piece.bytes()));
  }
  return Fingerprint(sample) | 1;
}

}  // namespace pipeshard
