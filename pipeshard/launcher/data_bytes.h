#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "pipeshard/base/file.h"

namespace pipeshard {

// The bytes of a data file, mapped into memory and read only where they are used. Thread-safe.
class DataBytes {
 public:
  // The file must not be empty. The first call installs a handler of SIGBUS, which passes on every
  // fault that is not one of Read's.
  static absl::StatusOr<DataBytes> Map(const std::string& path);
  // For a file whose contents had to be rewritten.
  static DataBytes Hold(std::string path, std::string contents);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  // Fills `target` from a range within size(). A file that was cut short meanwhile is an error, and
  // storage that hangs does so inside a FileCall.
  absl::Status Read(int64_t offset, absl::Span<std::byte> target) const;

 private:
  DataBytes() = default;

  std::string path_;
  Descriptor descriptor_;  // Only of a mapped file.
  std::shared_ptr<const char> bytes_;
  int64_t size_ = 0;
};

}  // namespace pipeshard
