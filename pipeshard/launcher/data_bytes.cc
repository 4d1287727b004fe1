#include "pipeshard/launcher/data_bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>

#include "pipeshard/base/check.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

// The most that one copy moves, so that slow storage can be told from hung storage.
constexpr size_t kCallBytes = size_t{4} << 20;

thread_local sigjmp_buf* volatile open_copy = nullptr;
struct sigaction earlier_action = {};

void OnBusError(int number) {
  if (open_copy != nullptr) siglongjmp(*open_copy, 1);
  sigaction(number, &earlier_action, nullptr);
  std::raise(number);
}

void CatchBusErrors() {
  struct sigaction action = {};
  action.sa_handler = OnBusError;
  action.sa_flags = SA_NODEFER;  // The jump restores no mask.
  sigaction(SIGBUS, &action, &earlier_action);
}

// False if a page is past the file's end, or its storage failed.
bool CopyPages(const char* source, absl::Span<std::byte> target) {
  sigjmp_buf recovery;
  if (sigsetjmp(recovery, /*savemask=*/0) != 0) {
    open_copy = nullptr;
    return false;
  }
  open_copy = &recovery;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(target.data(), source, target.size());
  std::atomic_signal_fence(std::memory_order_seq_cst);
  open_copy = nullptr;
  return true;
}

}  // namespace

absl::StatusOr<DataBytes> DataBytes::Map(const std::string& path) {
  static std::once_flag once;
  std::call_once(once, CatchBusErrors);
  const FileCall call("opening", path);
  DataBytes file;
  file.path_ = path;
  file.descriptor_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (!file.descriptor_.valid() || fstat(file.descriptor_.get(), &info) != 0) {
    return InvalidArgument(ErrnoMessage("cannot open " + path));
  }
  file.size_ = info.st_size;
  void* address = mmap(nullptr, file.size_, PROT_READ, MAP_SHARED, file.descriptor_.get(), 0);
  if (address == MAP_FAILED) return InvalidArgument(ErrnoMessage("cannot map " + path));
  file.bytes_.reset(static_cast<const char*>(address),
                    [address, size = file.size_](const char*) { munmap(address, size); });
  return file;
}

DataBytes DataBytes::Hold(std::string path, std::string contents) {
  const auto held = std::make_shared<const std::string>(std::move(contents));
  DataBytes file;
  file.path_ = std::move(path);
  file.bytes_ = std::shared_ptr<const char>(held, held->data());
  file.size_ = std::ssize(*held);
  return file;
}

absl::Status DataBytes::Read(int64_t offset, absl::Span<std::byte> target) const {
  const int64_t end = offset + std::ssize(target);
  PIPESHARD_CHECK(offset >= 0 && end <= size_);
  bool is_copied = true;
  for (size_t done = 0; is_copied && done < target.size(); done += kCallBytes) {
    const FileCall call("reading", path_);
    is_copied = CopyPages(bytes_.get() + offset + done, target.subspan(done, kCallBytes));
  }
  if (!descriptor_.valid()) return absl::OkStatus();
  // The rest of a shortened file's last page reads as zeros, without a fault.
  const FileCall call("reading", path_);
  struct stat info = {};
  if (fstat(descriptor_.get(), &info) != 0) {
    return absl::DataLossError(ErrnoMessage("cannot read " + path_));
  }
  if (info.st_size < size_) {
    return absl::DataLossError(
        absl::StrCat(path_, " was truncated from ", size_, " to ", info.st_size, " bytes"));
  }
  if (is_copied) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      "cannot read ", path_, ": it was truncated and written again, or its storage failed"));
}

}  // namespace pipeshard
