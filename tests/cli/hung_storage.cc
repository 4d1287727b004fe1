// A stand-in for storage that hangs, for LD_PRELOAD. A read or write of a file whose path contains
// $HUNG_PATH never returns or, with $HUNG_MILLISECONDS, returns after that time.
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>

namespace {

void HangIfChosen(int descriptor) {
  const char* chosen = std::getenv("HUNG_PATH");
  std::error_code error;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), error);
  if (chosen == nullptr || path.find(chosen) == std::string::npos) return;
  const char* milliseconds = std::getenv("HUNG_MILLISECONDS");
  while (milliseconds == nullptr) pause();
  std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(milliseconds)));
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
