// Which call into the file system is in progress. Storage that hangs never returns an error, so
// only another thread can notice it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace pipeshard {

// Marks one call, of bounded size, for as long as it lives. Thread-safe.
class FileCall {
 public:
  struct Sighting {
    int64_t number = 0;       // No two calls have the same.
    std::string description;  // "reading data.safetensors".
  };

  // Both texts must outlive the call.
  FileCall(absl::string_view action, absl::string_view path);
  FileCall(const FileCall&) = delete;
  FileCall& operator=(const FileCall&) = delete;
  ~FileCall();

  // The call of this process that has been in progress for longest.
  static std::optional<Sighting> Oldest();

 private:
  absl::string_view action_;
  absl::string_view path_;
  int64_t number_ = 0;
};

}  // namespace pipeshard
