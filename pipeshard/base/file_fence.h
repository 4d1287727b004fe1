#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/base/file.h"

namespace pipeshard {

// While it lives, InputFile and AtomicFile on this thread reach only places that it admits. It is
// asked where a file or a folder really lies once that is held open, so no link that is swapped in
// at any moment leads past it.
class FileFence {
 public:
  // `admits` takes an absolute path without links.
  explicit FileFence(std::function<bool(const std::string&)> admits);
  FileFence(const FileFence&) = delete;
  FileFence& operator=(const FileFence&) = delete;
  ~FileFence();

  // A path that keeps leading to what `path` leads to now, for as long as `pin` stays open. Without
  // a fence it is `path` itself.
  static absl::StatusOr<std::string> Pass(const std::string& path, Descriptor& pin);

 private:
  const std::function<bool(const std::string&)> admits_;
  const FileFence* const outer_;
};

}  // namespace pipeshard
