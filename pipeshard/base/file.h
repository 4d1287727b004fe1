// Files to read and files to replace. Every error names the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pipeshard {

inline absl::Span<const std::byte> AsBytes(absl::string_view text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size()};
}

inline absl::Span<std::byte> AsWritableBytes(std::string& text) {
  return {reinterpret_cast<std::byte*>(text.data()), text.size()};
}

inline absl::string_view AsText(absl::Span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// "`what`: " and the text for errno.
std::string ErrnoMessage(absl::string_view what);

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  bool valid() const { return number_ >= 0; }

 private:
  int number_;
};

// A regular file, open for reading. Thread-safe.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  const std::string& path() const { return path_; }
  // The size when it was opened.
  int64_t size() const { return size_; }

  // Fills all of `target`, or reports that the file was cut short.
  absl::Status Read(int64_t offset, absl::Span<std::byte> target) const;
  absl::StatusOr<std::string> Read(int64_t offset, int64_t bytes) const;

  // The whole file, mapped into memory for as long as the pointer lives. Not for an empty file.
  absl::StatusOr<std::shared_ptr<const char>> Map() const;

 private:
  InputFile(std::string path, Descriptor descriptor, int64_t size)
      : path_(std::move(path)), descriptor_(std::move(descriptor)), size_(size) {}

  std::string path_;
  Descriptor descriptor_;
  int64_t size_;
};

// A file that appears at its path whole, on Commit, or not at all. Where the file system allows it,
// the draft has no name, so that even a killed process leaves nothing behind.
class AtomicFile {
 public:
  // Reserves `bytes`, so that an unwritable or full place is found before the work is done.
  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(const std::string& path, int64_t bytes);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  absl::Status Write(int64_t offset, absl::Span<const std::byte> bytes);
  absl::Status Commit();

 private:
  AtomicFile() = default;

  std::string path_;       // For messages.
  Descriptor folder_pin_;  // See FileFence.
  std::string target_path_;
  std::string draft_path_;
  bool draft_is_named_ = false;
  Descriptor descriptor_;
};

absl::Status WriteFileAtomically(const std::string& path, absl::string_view contents);

// An absolute path without links, "." or "..". The file need not exist.
std::string ResolvePath(const std::string& path);

// A 64-bit hash that is the same on every machine and in every release.
uint64_t Fingerprint(absl::string_view bytes);

}  // namespace pipeshard
