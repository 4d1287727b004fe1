// A stand-in for storage that hangs, for LD_PRELOAD. A read or write of a file whose path contains
// $HUNG_PATH never returns.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

void HangIfChosen(int descriptor) {
  const char* chosen = std::getenv("HUNG_PATH");
  std::error_code error;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), error);
  while (chosen != nullptr && path.find(chosen) != std::string::npos) pause();
}

}  // namespace

ssize_t pread(int descriptor, void* target, size_t bytes, off_t offset) {
  HangIfChosen(descriptor);
  return syscall(SYS_pread64, descriptor, target, bytes, offset);
}

ssize_t pwrite(int descriptor, const void* source, size_t bytes, off_t offset) {
  HangIfChosen(descriptor);
  return syscall(SYS_pwrite64, descriptor, source, bytes, offset);
}
