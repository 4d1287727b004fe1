#include "pipeshard/launcher/data/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

// The most that one copy moves, so that slow storage can be told from hung storage.
constexpr size_t kCallBytes = size_t{4} << 20;

constexpr int64_t kTextBlockBytes = 16 << 10;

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

// `before` is the byte that precedes the text.
std::string WithLineFeeds(char before, absl::string_view text) {
  if (before == '\r') absl::ConsumePrefix(&text, "\n");
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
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
  if (file.size_ == 0) return file;
  void* address = mmap(nullptr, file.size_, PROT_READ, MAP_SHARED, file.descriptor_.get(), 0);
  if (address == MAP_FAILED) return InvalidArgument(ErrnoMessage("cannot map " + path));
  file.bytes_.reset(static_cast<const char*>(address),
                    [address, size = file.size_](const char*) { munmap(address, size); });
  return file;
}

absl::Status DataBytes::UnifyLineEnds(const InputFile& file) {
  constexpr int64_t kScanBytes = 64 * kTextBlockBytes;
  std::vector<int64_t> ends;
  bool has_returns = false;
  char before = 0;
  for (int64_t offset = 0; offset < size_; offset += kScanBytes) {
    ASSIGN_OR_RETURN(const std::string text,
                     file.Read(offset, std::min(kScanBytes, size_ - offset)));
    for (size_t at = 0; at < text.size(); at += kTextBlockBytes) {
      const absl::string_view block = absl::string_view(text).substr(at, kTextBlockBytes);
      has_returns = has_returns || absl::StrContains(block, '\r');
      const int64_t length =
          has_returns ? std::ssize(WithLineFeeds(before, block)) : std::ssize(block);
      ends.push_back((ends.empty() ? 0 : ends.back()) + length);
      before = block.back();
    }
  }
  if (has_returns) block_ends_ = std::move(ends);
  return absl::OkStatus();
}

absl::Status DataBytes::Read(int64_t offset, absl::Span<std::byte> target) const {
  if (!block_ends_.empty()) return ReadText(offset, target);
  return ReadRuns(offset, std::ssize(target), 0, target);
}

absl::Status DataBytes::ReadText(int64_t offset, absl::Span<std::byte> target) const {
  PIPESHARD_CHECK(offset >= 0 && offset + std::ssize(target) <= size());
  while (!target.empty()) {
    const auto block = std::ranges::upper_bound(block_ends_, offset) - block_ends_.begin();
    const int64_t begin = block * kTextBlockBytes;
    const int64_t lead = block > 0 ? 1 : 0;
    std::string stored(lead + std::min(kTextBlockBytes, size_ - begin), '\0');
    RETURN_IF_ERROR(ReadRuns(begin - lead, std::ssize(stored), 0, AsWritableBytes(stored)));
    const std::string text =
        WithLineFeeds(lead > 0 ? stored[0] : '\0', absl::string_view(stored).substr(lead));
    const int64_t first = block > 0 ? block_ends_[block - 1] : 0;
    if (first + std::ssize(text) != block_ends_[block]) {
      return absl::DataLossError(path_ + " has changed since it was opened");
    }
    const absl::Span<const std::byte> part = AsBytes(text).subspan(offset - first, target.size());
    std::ranges::copy(part, target.begin());
    target.remove_prefix(part.size());
    offset += std::ssize(part);
  }
  return absl::OkStatus();
}

absl::Status DataBytes::ReadRuns(int64_t offset, int64_t run, int64_t stride,
                                 absl::Span<std::byte> target) const {
  bool is_copied = true;
  for (; !target.empty(); target.remove_prefix(run), offset += stride) {
    PIPESHARD_CHECK(offset >= 0 && offset + run <= size_);
    for (size_t done = 0; is_copied && done < static_cast<size_t>(run); done += kCallBytes) {
      const FileCall call("reading", path_);
      is_copied =
          CopyPages(bytes_.get() + offset + done, target.first(run).subspan(done, kCallBytes));
    }
  }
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
