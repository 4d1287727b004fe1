#include "pipeshard/launcher/data_file.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

// Checks that the mapping is of the file whose header was read.
absl::StatusOr<DataBytes> MapWhole(const InputFile& file) {
  if (file.size() == 0) return DataBytes::Hold(file.path(), "");
  ASSIGN_OR_RETURN(DataBytes bytes, DataBytes::Map(file.path()));
  if (bytes.size() == file.size()) return bytes;
  return InvalidArgument(file.path(), " changed while it was opened; is it still being written?");
}

absl::StatusOr<DataFile> OpenText(const InputFile& file) {
  constexpr absl::string_view kMark = "\xEF\xBB\xBF";
  constexpr int64_t kSampleBytes = 1 << 20;
  const bool is_small = file.size() <= DataFile::kMaxRewrittenTextBytes;
  ASSIGN_OR_RETURN(const std::string head, file.Read(0, is_small ? file.size() : kSampleBytes));
  if (absl::StartsWith(head, "\xFF\xFE") || absl::StartsWith(head, "\xFE\xFF")) {
    return InvalidArgument(file.path(), ": the text is UTF-16 or UTF-32, whose bytes are mostly ",
                           "padding; save it as UTF-8");
  }
  const bool has_returns = absl::StrContains(head, '\r');
  ASSIGN_OR_RETURN(
      DataBytes bytes,
      has_returns && is_small
          ? absl::StatusOr<DataBytes>(DataBytes::Hold(
                file.path(), absl::StrReplaceAll(head, {{"\r\n", "\n"}, {"\r", "\n"}})))
          : MapWhole(file));
  const int64_t start = absl::StartsWith(head, kMark) ? std::ssize(kMark) : 0;
  const StoredTokens tokens = {.offset = start, .count = bytes.size() - start};
  DataFile text = {.bytes = std::move(bytes), .tokens = tokens, .is_text = true};
  if (has_returns && !is_small) {
    text.warning = absl::StrCat(file.path(), " has CRLF line ends, which stay in a text of over ",
                                FormatBytes(DataFile::kMaxRewrittenTextBytes),
                                "; to train without them, convert it with dos2unix");
  }
  return text;
}

absl::StatusOr<DataFile> OpenTokens(const InputFile& file) {
  ASSIGN_OR_RETURN(const StoredTokens tokens, ReadNpyHeader(file));
  ASSIGN_OR_RETURN(DataBytes bytes, MapWhole(file));
  return DataFile{.bytes = std::move(bytes), .tokens = tokens};
}

absl::StatusOr<DataFile> OpenTensors(const InputFile& file) {
  absl::StatusOr<StoredTensors> tensors = ReadSafetensorsHeader(file);
  if (!tensors.ok()) {
    if (absl::EndsWithIgnoreCase(file.path(), ".safetensors")) return tensors.status();
    return InvalidArgument(tensors.status().message(), "; data is safetensors, text in a file ",
                           "whose name ends in .txt, or tokens in one that ends in .npy");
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
  return absl::EndsWithIgnoreCase(path, ".npy") ? OpenTokens(file) : OpenTensors(file);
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
