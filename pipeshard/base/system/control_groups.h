#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace pipeshard {

struct ControlGroup {
  std::string name;  // Such as "/job/step".
  std::filesystem::path folder;
  int version = 2;
};

// The groups whose limits on "cpu" or "memory" bind this process: its own, and all above them.
// `root` is where proc/ and sys/ lie.
std::vector<ControlGroup> FindControlGroups(const std::string& controller,
                                            const std::filesystem::path& root);

}  // namespace pipeshard
