#include "tests/fuzz/support.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/file.h"

namespace pipeshard::fuzz {
namespace {

struct Folder {
  Folder() { PIPESHARD_CHECK(mkdtemp(path.data()) != nullptr); }
  ~Folder() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "pipeshard-fuzz-XXXXXX";
};

}  // namespace

std::string ScratchPath(absl::string_view name) {
  static const Folder folder;
  return absl::StrCat(folder.path, "/", name);
}

void WriteFile(const std::string& path, absl::string_view contents) {
  std::filesystem::remove(path);  // Some file systems flush a file that is emptied and rewritten.
  std::ofstream file(path, std::ios::binary);
  PIPESHARD_CHECK(file.write(contents.data(), std::ssize(contents)).flush().good());
}

std::string ReadFile(const std::string& path) {
  const InputFile file = InputFile::Open(path).value();
  return file.Read(0, file.size()).value();
}

}  // namespace pipeshard::fuzz
