#include "pipeshard/launcher/process/worker_program.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>

#include "pipeshard/base/file.h"

namespace pipeshard {
namespace {

// The shared library, or the program that holds this code itself.
std::filesystem::path FileOfThisCode() {
  Dl_info symbol = {};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&FileOfThisCode), &symbol, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_library = object != nullptr && object->l_name[0] != '\0';
  return ResolvePath(is_library ? object->l_name : "/proc/self/exe");
}

}  // namespace

std::string WorkerProgram(const std::string& chosen) {
  if (!chosen.empty()) return chosen;
  if (const char* named = std::getenv("PIPESHARD_WORKER")) return named;
  return FileOfThisCode().parent_path().parent_path() / "bin/pipeshard";
}

}  // namespace pipeshard
