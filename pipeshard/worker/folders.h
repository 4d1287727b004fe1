// The only places in which a worker touches files.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace pipeshard {

// Each objection is empty if there is none. A path counts by where its links lead at the time of
// the call. Thread-safe.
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

 private:
  std::string WhyForbidden(const std::string& path) const;

  std::vector<std::string> folders_;
};

// Refuses what is not a folder now.
absl::Status CheckFoldersExist(const std::vector<std::string>& folders);

}  // namespace pipeshard
