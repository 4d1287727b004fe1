#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/base/file.h"

namespace pipeshard {

// The bytes of a data file, mapped into memory and read only where they are used. Thread-safe.
class DataBytes {
 public:
  // The first call installs a handler of SIGBUS, which passes on every
  // fault that is not one of Read's.
  static absl::StatusOr<DataBytes> Map(const std::string& path);

  // From now on, CRLF and CR read as LF, and offsets count that way. It reads all of `file`, which
  // is the one that is mapped, and keeps an index but no copy.
  absl::Status UnifyLineEnds(const InputFile& file);

  const std::string& path() const { return path_; }
  int64_t size() const { return block_ends_.empty() ? size_ : block_ends_.back(); }

  // Fills `target` from a range within size(). A file that was cut short meanwhile is an error, and
  // storage that hangs does so inside a FileCall.
  absl::Status Read(int64_t offset, absl::Span<std::byte> target) const;
  // The same from ranges of `run` bytes, each a `stride` after the last. Not for a text.
  absl::Status ReadRuns(int64_t offset, int64_t run, int64_t stride,
                        absl::Span<std::byte> target) const;

 private:
  DataBytes() = default;

  absl::Status ReadText(int64_t offset, absl::Span<std::byte> target) const;

  std::string path_;
  Descriptor descriptor_;
  std::shared_ptr<const char> bytes_;
  int64_t size_ = 0;
  // Only of a text that has a CR: for each block of the file, where it ends once it is unified.
  std::vector<int64_t> block_ends_;
};

}  // namespace pipeshard
