#include "pipeshard/runtime/cuda/kernels/elementwise/cache.h"

#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "pipeshard/base/file.h"
#include "pipeshard/runtime/cuda/driver/check.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/compiler.h"

namespace pipeshard::cuda {
namespace {

constexpr int64_t kMaxFileBytes = int64_t{64} << 20;

std::string Digest(const std::string& bytes) {
  return absl::StrCat(absl::Hex(Fingerprint(bytes), absl::kZeroPad16));
}

// A file is this line and the code.
std::string FirstLine(const std::string& key, const std::string& code) {
  return absl::StrCat("pipeshard program 1 ", Digest(key + code), "\n");
}

std::optional<std::string> ReadCode(const std::string& path, const std::string& key) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok() || file->size() > kMaxFileBytes) return std::nullopt;
  const absl::StatusOr<std::string> read = file->Read(0, file->size());
  if (!read.ok()) return std::nullopt;
  const std::string& contents = *read;
  std::string code = contents.substr(contents.find('\n') + 1);
  if (contents != FirstLine(key, code) + code) return std::nullopt;
  return code;
}

// Each has a lock of its own, so that devices compile different programs at the same time.
struct Entry {
  std::mutex mutex;
  cudaKernel_t kernel = nullptr;
};

Entry& EntryOf(const std::string& key) {
  static std::mutex mutex;
  static auto& entries = *new std::map<std::string, Entry>;
  const std::lock_guard lock(mutex);
  return entries[key];
}

}  // namespace

std::string CacheFolder() {
  const char* const cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && cache[0] == '/') return absl::StrCat(cache, "/pipeshard");
  const char* const home = std::getenv("HOME");
  return home != nullptr && home[0] == '/' ? absl::StrCat(home, "/.cache/pipeshard") : "";
}

absl::StatusOr<std::string> CachedOnDisk(const std::string& folder, const std::string& key,
                                         absl::FunctionRef<absl::StatusOr<std::string>()> make) {
  if (folder.empty()) return make();
  const std::string path = absl::StrCat(folder, "/", Digest(key), ".program");
  if (std::optional<std::string> code = ReadCode(path, key)) return *std::move(code);
  ASSIGN_OR_RETURN(std::string code, make());
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  WriteFileAtomically(path, FirstLine(key, code) + code).IgnoreError();
  return code;
}

absl::StatusOr<cudaKernel_t> LoadKernel(const std::string& source, const char* name,
                                        int architecture) {
  ASSIGN_OR_RETURN(const SourceCompiler compiler, SourceCompiler::For(architecture));
  const std::string key = absl::StrCat(compiler.identity(), "\n", name, "\n", source);
  Entry& entry = EntryOf(key);
  const std::lock_guard lock(entry.mutex);
  if (entry.kernel == nullptr) {
    ASSIGN_OR_RETURN(const std::string code,
                     CachedOnDisk(CacheFolder(), key, [&] { return compiler.Compile(source); }));
    cudaLibrary_t library = nullptr;
    CUDA_TRY(cudaLibraryLoadData, &library, code.data(), nullptr, nullptr, /*numJitOptions=*/0,
             nullptr, nullptr, /*numLibraryOptions=*/0);
    CUDA_TRY(cudaLibraryGetKernel, &entry.kernel, library, name);
  }
  // A library belongs to no device. Asking about its kernel loads that on the current one.
  cudaFuncAttributes attributes;
  CUDA_TRY(cudaFuncGetAttributes, &attributes, entry.kernel);
  return entry.kernel;
}

}  // namespace pipeshard::cuda
