#include "pipeshard/base/file_fence.h"

#include <fcntl.h>

#include <filesystem>
#include <utility>

#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

thread_local const FileFence* present_fence = nullptr;

}  // namespace

FileFence::FileFence(std::function<bool(const std::string&)> admits)
    : admits_(std::move(admits)), outer_(std::exchange(present_fence, this)) {}

FileFence::~FileFence() { present_fence = outer_; }

absl::StatusOr<std::string> FileFence::Pass(const std::string& path, Descriptor& pin) {
  if (present_fence == nullptr) return path;
  pin = Descriptor(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!pin.valid()) return InvalidArgument(ErrnoMessage("cannot open " + path));
  std::string pinned = absl::StrCat("/proc/self/fd/", pin.get());
  std::error_code error;
  const std::string place = std::filesystem::read_symlink(pinned, error);
  if (!error && present_fence->admits_(place)) return pinned;
  return InvalidArgument("cannot use ", path, ": it leads out of the folders that may be used");
}

}  // namespace pipeshard
