#include "pipeshard/runtime/loader/cuda_module.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

std::filesystem::path ModulePath() {
  if (const char* chosen = std::getenv("PIPESHARD_CUDA_MODULE")) return chosen;
  const std::filesystem::path program = ResolvePath("/proc/self/exe");
  return program.parent_path().parent_path() / "lib/libpipeshard_cuda.so";
}

absl::StatusOr<const CudaModule*> Load() {
  const std::filesystem::path path = ModulePath();
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return InvalidArgument("the CUDA back end is missing: there is no ", path.string(),
                           "; install the CUDA 13 toolkit, NCCL and cuDNN, and build again");
  }
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library == nullptr ? nullptr : dlsym(library, "PipeshardCudaModule");
  if (entry == nullptr) {
    return InvalidArgument("the CUDA back end cannot be loaded: ", dlerror(),
                           "; it needs the libraries of CUDA 13, NCCL 2.28 and cuDNN 9, such as ",
                           "in $LD_LIBRARY_PATH");
  }
  return reinterpret_cast<decltype(&PipeshardCudaModule)>(entry)();
}

}  // namespace

absl::StatusOr<const CudaModule*> LoadCudaModule() {
  static const absl::StatusOr<const CudaModule*> module = Load();
  return module;
}

}  // namespace pipeshard
