#include "pipeshard/base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "pipeshard/base/file_call.h"
#include "pipeshard/base/file_fence.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

// The most that one call moves, so that slow storage can be told from hung storage.
constexpr size_t kCallBytes = size_t{4} << 20;

// Written bytes go to the storage in runs of this size, so that the last flush is short too.
constexpr int64_t kFlushBytes = int64_t{64} << 20;

// Storage that hangs then does so in a known call, and not at some later use of the memory.
void PageIn(const volatile char* bytes, size_t size, const std::string& path) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (size_t start = 0; start < size; start += kCallBytes) {
    const FileCall call("reading", path);
    for (size_t at = start; at < std::min(size, start + kCallBytes); at += page) {
      [[maybe_unused]] const char first = bytes[at];
    }
  }
}

}  // namespace

std::string ErrnoMessage(absl::string_view what) {
  return absl::StrCat(what, ": ", std::generic_category().message(errno));
}

Descriptor::~Descriptor() {
  if (valid()) close(number_);
}

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  const FileCall call("opening", path);
  Descriptor pin;
  ASSIGN_OR_RETURN(const std::string pinned, FileFence::Pass(path, pin));
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor descriptor(open(pinned.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (!descriptor.valid() || fstat(descriptor.get(), &info) != 0) {
    return InvalidArgument(ErrnoMessage("cannot open " + path));
  }
  if (!S_ISREG(info.st_mode)) {
    return InvalidArgument(path, S_ISDIR(info.st_mode) ? " is a folder" : " is a pipe or a device",
                           ", not a file");
  }
  return InputFile(path, std::move(descriptor), info.st_size);
}

absl::Status InputFile::Read(int64_t offset, absl::Span<std::byte> target) const {
  while (!target.empty()) {
    const FileCall call("reading", path_);
    const ssize_t count =
        pread(descriptor_.get(), target.data(), std::min(target.size(), kCallBytes), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::DataLossError(ErrnoMessage("cannot read " + path_));
    if (count == 0) {
      return absl::DataLossError(absl::StrCat(path_, " was truncated: it has no byte ", offset));
    }
    target.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::Read(int64_t offset, int64_t bytes) const {
  std::string contents(bytes, '\0');
  RETURN_IF_ERROR(Read(offset, AsWritableBytes(contents)));
  return contents;
}

absl::StatusOr<std::shared_ptr<const char>> InputFile::Map() const {
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor_.get(), 0);
  if (address == MAP_FAILED) return InvalidArgument(ErrnoMessage("cannot read " + path_));
  // No protobuf file is larger, and a wrong file of any size should be refused quickly.
  constexpr int64_t kEagerBytes = int64_t{2} << 30;
  PageIn(static_cast<const char*>(address), std::min(size_, kEagerBytes), path_);
  return std::shared_ptr<const char>(
      static_cast<const char*>(address),
      [address, size = size_](const char*) { munmap(address, size); });
}

absl::StatusOr<std::unique_ptr<AtomicFile>> AtomicFile::Create(const std::string& path,
                                                               int64_t bytes) {
  const FileCall call("creating", path);
  std::unique_ptr<AtomicFile> file(new AtomicFile());
  const std::filesystem::path resolved = file->path_ = ResolvePath(path);
  ASSIGN_OR_RETURN(const std::string folder,
                   FileFence::Pass(resolved.parent_path(), file->folder_pin_));
  file->target_path_ = folder / resolved.filename();
  file->draft_path_ =
      absl::StrCat(folder, "/.pipeshard-", absl::Hex(std::random_device()()), ".tmp");
  struct stat info = {};
  if (stat(file->target_path_.c_str(), &info) == 0 && !S_ISREG(info.st_mode)) {
    return InvalidArgument("cannot write ", path, ": it exists and is not a regular file");
  }
  file->descriptor_ = Descriptor(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (!file->descriptor_.valid() && errno == EOPNOTSUPP) {  // NFS, for one.
    file->descriptor_ =
        Descriptor(open(file->draft_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
    file->draft_is_named_ = file->descriptor_.valid();
  }
  if (!file->descriptor_.valid()) return InvalidArgument(ErrnoMessage("cannot write " + path));
  if (bytes > 0 && fallocate(file->descriptor_.get(), 0, 0, bytes) != 0 && errno != EOPNOTSUPP) {
    return InvalidArgument(ErrnoMessage(absl::StrCat("cannot write ", bytes, " bytes to ", path)));
  }
  return file;
}

AtomicFile::~AtomicFile() {
  if (draft_is_named_) unlink(draft_path_.c_str());
}

absl::Status AtomicFile::Write(int64_t offset, absl::Span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const FileCall call("writing", path_);
    const ssize_t count =
        pwrite(descriptor_.get(), bytes.data(), std::min(bytes.size(), kCallBytes), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::DataLossError(ErrnoMessage("cannot write " + path_));
    if (offset / kFlushBytes != (offset + count) / kFlushBytes &&
        sync_file_range(descriptor_.get(), 0, 0,
                        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) != 0 &&
        (errno == EIO || errno == ENOSPC || errno == EDQUOT)) {
      return absl::DataLossError(ErrnoMessage("cannot write " + path_));
    }
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  const FileCall call("writing", path_);
  const auto failure = [&] { return absl::DataLossError(ErrnoMessage("cannot write " + path_)); };
  if (fsync(descriptor_.get()) != 0) return failure();
  if (!draft_is_named_) {
    const std::string link = absl::StrCat("/proc/self/fd/", descriptor_.get());
    if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, draft_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      return failure();
    }
    draft_is_named_ = true;
  }
  if (rename(draft_path_.c_str(), target_path_.c_str()) != 0) return failure();
  draft_is_named_ = false;
  return absl::OkStatus();
}

absl::Status WriteFileAtomically(const std::string& path, absl::string_view contents) {
  ASSIGN_OR_RETURN(auto file, AtomicFile::Create(path, std::ssize(contents)));
  RETURN_IF_ERROR(file->Write(0, AsBytes(contents)));
  return file->Commit();
}

std::string ResolvePath(const std::string& path) {
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  const std::filesystem::path resolved = std::filesystem::weakly_canonical(absolute, error);
  return error ? absolute : resolved;
}

uint64_t Fingerprint(absl::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace pipeshard
