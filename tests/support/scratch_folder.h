#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "pipeshard/base/check.h"

namespace pipeshard {

// A new folder that is removed with all that is in it.
class ScratchFolder {
 public:
  ScratchFolder() { PIPESHARD_CHECK(mkdtemp(root_.data()) != nullptr); }
  ~ScratchFolder() { std::filesystem::remove_all(root_); }

  std::string Path(const std::string& name) const { return root_ + "/" + name; }

  // Returns the file's path.
  std::string Write(const std::string& name, const std::string& contents) const {
    std::filesystem::create_directories(std::filesystem::path(Path(name)).parent_path());
    std::ofstream(Path(name), std::ios::binary) << contents;
    return Path(name);
  }

 private:
  std::string root_ = ::testing::TempDir() + "pipeshard-XXXXXX";
};

}  // namespace pipeshard
