#include "pipeshard/launcher/data/file.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

// Checks that the mapping is of the file whose header was read.
absl::StatusOr<DataBytes> MapWhole(const InputFile& file) {
  ASSIGN_OR_RETURN(DataBytes bytes, DataBytes::Map(file.path()));
  if (bytes.size() == file.size()) return bytes;
  return InvalidArgument(file.path(), " changed while it was opened; is it still being written?");
}

absl::StatusOr<std::string> ReadHead(const InputFile& file) {
  return file.Read(0, std::min<int64_t>(file.size(), 1 << 16));
}

absl::StatusOr<DataFile> OpenText(const InputFile& file) {
  constexpr absl::string_view kMark = "\xEF\xBB\xBF";
  ASSIGN_OR_RETURN(const std::string head, ReadHead(file));
  if (absl::StartsWith(head, "\xFF\xFE") || absl::StartsWith(head, "\xFE\xFF")) {
    return InvalidArgument(file.path(), ": the text is UTF-16 or UTF-32, whose bytes are mostly ",
                           "padding; save it as UTF-8");
  }
  ASSIGN_OR_RETURN(DataBytes bytes, MapWhole(file));
  RETURN_IF_ERROR(bytes.UnifyLineEnds(file));
  const int64_t start = absl::StartsWith(head, kMark) ? std::ssize(kMark) : 0;
  StoredArray array = {.type = {DType::kUInt8, {bytes.size() - start}}, .offset = start};
  return DataFile{
      .bytes = std::move(bytes), .format = DataFile::Format::kText, .array = std::move(array)};
}

absl::StatusOr<DataFile> OpenArray(const InputFile& file) {
  ASSIGN_OR_RETURN(StoredArray array, ReadNpyHeader(file));
  ASSIGN_OR_RETURN(DataBytes bytes, MapWhole(file));
  return DataFile{
      .bytes = std::move(bytes), .format = DataFile::Format::kNpy, .array = std::move(array)};
}

// Tokens of 32 or 64 bits, read as such of 16, have zeros in between.
bool HasWideTokens(absl::string_view head) {
  bool has_tokens = false;
  for (size_t at = 0; at + 4 <= head.size(); at += 4) {
    if (head[at + 2] != 0 || head[at + 3] != 0) return false;
    has_tokens |= head[at] != 0 || head[at + 1] != 0;
  }
  return has_tokens;
}

// The name says nothing of the type, so a file that shows another than nanoGPT's is refused.
absl::StatusOr<DataFile> OpenBareTokens(const InputFile& file) {
  constexpr absl::string_view kLlmcMagic = "\x88\xD8\x34\x01";
  ASSIGN_OR_RETURN(const std::string head, ReadHead(file));
  const char* problem = nullptr;
  if (file.size() % 2 != 0) problem = "has an odd number of bytes";
  if (HasWideTokens(head)) problem = "seems to have tokens of 32 or 64 bits";
  if (absl::StartsWith(head, "PK\x03\x04")) problem = "is an archive, as torch.save writes";
  if (absl::StartsWith(head, kLlmcMagic)) problem = "has llm.c's header";
  if (problem != nullptr) {
    return InvalidArgument(file.path(), " ", problem,
                           ", and a .bin file is bare uint16 tokens; save ",
                           "them with numpy.save, which records their type");
  }
  ASSIGN_OR_RETURN(DataBytes bytes, MapWhole(file));
  return DataFile{.bytes = std::move(bytes),
                  .format = DataFile::Format::kBare,
                  .array = {.type = {DType::kUInt16, {file.size() / 2}}}};
}

absl::StatusOr<DataFile> OpenTensors(const InputFile& file) {
  absl::StatusOr<StoredTensors> tensors = ReadSafetensorsHeader(file);
  if (!tensors.ok()) {
    if (absl::EndsWithIgnoreCase(file.path(), ".safetensors")) return tensors.status();
    return InvalidArgument(tensors.status().message(), "; data is safetensors, text in a file ",
                           "whose name ends in .txt, or tokens in one that ends in .npy or .bin");
  }
  ASSIGN_OR_RETURN(DataBytes bytes, MapWhole(file));
  return DataFile{.bytes = std::move(bytes), .tensors = *std::move(tensors)};
}

}  // namespace

absl::StatusOr<DataFile> DataFile::Open(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() > kMaxBytes) {
    return InvalidArgument(path, " has ", FormatBytes(file.size()),
                           ", and a data file may have at most ", FormatBytes(kMaxBytes));
  }
  if (absl::EndsWithIgnoreCase(path, ".txt")) return OpenText(file);
  if (absl::EndsWithIgnoreCase(path, ".npy")) return OpenArray(file);
  absl::StatusOr<DataFile> tensors = OpenTensors(file);
  if (tensors.ok() || !absl::EndsWithIgnoreCase(path, ".bin")) return tensors;
  return OpenBareTokens(file);
}

std::map<std::string, Shape> DataFile::Shapes() const {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, stored] : tensors) shapes[name] = stored.type.shape;
  if (array.type.shape.size() > 1) shapes[""] = array.type.shape;
  return shapes;
}

absl::StatusOr<std::vector<DataFile>> OpenDataFiles(const std::vector<std::string>& paths) {
  std::vector<DataFile> files;
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(DataFile file, DataFile::Open(path));
    files.push_back(std::move(file));
  }
  return files;
}

}  // namespace pipeshard
