#include "pipeshard/runtime/loader/cuda_module.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

bool Exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

// A wheel has a module for each major version of CUDA, and lies beside the packages of the version
// that PyTorch has installed. Without those, the system's libraries decide.
std::filesystem::path ModuleOfWheel(const std::filesystem::path& package) {
  const std::filesystem::path nvidia = package.parent_path() / "nvidia";
  const bool is_12 = !Exists(nvidia / "cu13/lib/libcudart.so.13") &&
                     (Exists(nvidia / "cuda_runtime/lib/libcudart.so.12") ||
                      dlopen("libcudart.so.13", RTLD_LAZY | RTLD_LOCAL) == nullptr);
  return package / (is_12 ? "lib/libpipeshard_cuda12.so" : "lib/libpipeshard_cuda13.so");
}

std::filesystem::path ModulePath() {
  if (const char* chosen = std::getenv("PIPESHARD_CUDA_MODULE")) return chosen;
  const std::filesystem::path program = ResolvePath("/proc/self/exe");
  const std::filesystem::path prefix = program.parent_path().parent_path();
  if (Exists(prefix / "lib/libpipeshard_cuda13.so")) return ModuleOfWheel(prefix);
  return prefix / "lib/libpipeshard_cuda.so";
}

absl::StatusOr<const CudaModule*> Load() {
  const std::filesystem::path path = ModulePath();
  if (!Exists(path)) {
    return InvalidArgument("the CUDA back end is missing: there is no ", path.string(),
                           "; install the CUDA toolkit, NCCL and cuDNN, and build again");
  }
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library == nullptr ? nullptr : dlsym(library, "PipeshardCudaModule");
  if (entry == nullptr) {
    return InvalidArgument(
        "the CUDA back end cannot be loaded: ", dlerror(),
        "; it needs the libraries of CUDA, NCCL and cuDNN, from PyTorch for CUDA ",
        "or in $LD_LIBRARY_PATH");
  }
  return reinterpret_cast<decltype(&PipeshardCudaModule)>(entry)();
}

}  // namespace

absl::StatusOr<const CudaModule*> LoadCudaModule() {
  static const absl::StatusOr<const CudaModule*> module = Load();
  return module;
}

}  // namespace pipeshard
