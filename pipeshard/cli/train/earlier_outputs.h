#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace pipeshard::cli {

// Files of an earlier run, which are renamed aside before this one writes in their place.
class EarlierOutputs {
 public:
  // Does nothing unless the path is a file with something in it.
  absl::Status SetAside(const std::string& path);
  // "m is now m.earlier; ...", or nothing. They then stay for good.
  std::string Keep();
  // Deletes those that have not been kept, for a run that has succeeded.
  void Drop();

 private:
  struct Renamed {
    std::string from;
    std::string to;
  };
  std::vector<Renamed> renamed_;
};

// `path` with `tag` before its extension, as in "w.earlier.safetensors", and with a number too if
// that is taken.
std::string UnusedName(const std::string& path, const std::string& tag);

}  // namespace pipeshard::cli
