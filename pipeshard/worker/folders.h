// The only places in which a worker touches files.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/base/file_fence.h"

namespace pipeshard {

// Each objection is empty if there is none. It only gives the reason: links may change, so
// whatever then uses files does so inside the fence. Thread-safe.
class Folders {
 public:
  // They need not exist yet. A relative one starts at the present working directory.
  explicit Folders(const std::vector<std::string>& folders);

  // To reading or writing one file.
  std::string ObjectionTo(const std::string& path) const;
  // To reading all that lies directly in a folder.
  std::string ObjectionToReading(const std::string& folder) const;
  // To exchanging files in a folder with the caller, who has just made the file `marker` there.
  std::string ObjectionToSharing(const std::string& folder, const std::string& marker) const;

  FileFence Fence() const;

 private:
  bool Holds(const std::string& resolved) const;
  std::string WhyForbidden(const std::string& path) const;

  std::vector<std::string> folders_;
};

// Refuses what is not a folder now.
absl::Status CheckFoldersExist(const std::vector<std::string>& folders);

}  // namespace pipeshard
