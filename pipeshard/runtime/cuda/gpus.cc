#include "pipeshard/runtime/cuda/gpus.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "pipeshard/base/units.h"
#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {
namespace {

constexpr int kLeastArchitecture = 80;
// CUDA writes the version 12.4 as 12040. Any driver of the same major version will do.
constexpr int kMajorVersion = CUDART_VERSION / 1000;

absl::StatusOr<int> CountGpus() {
  int driver = 0;
  CUDA_TRY(cudaDriverGetVersion, &driver);
  if (driver == 0) {
    return InvalidArgument("there is no NVIDIA driver; install one for CUDA ", kMajorVersion,
                           ", or use --device cpu");
  }
  if (driver / 1000 < kMajorVersion) {
    return InvalidArgument("the NVIDIA driver is too old: it supports CUDA ", driver / 1000, ".",
                           driver % 1000 / 10, "; install one for CUDA ", kMajorVersion);
  }
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result != cudaSuccess && result != cudaErrorNoDevice) {
    return InvalidArgument("the NVIDIA driver cannot be used: ", cudaGetErrorString(result));
  }
  if (result == cudaErrorNoDevice || count == 0) {
    return InvalidArgument("there is no GPU that this process can see; check nvidia-smi and ",
                           "$CUDA_VISIBLE_DEVICES, or use --device cpu");
  }
  return count;
}

int ArchitectureOf(const cudaDeviceProp& properties) {
  return properties.major * 10 + properties.minor;
}

absl::Status TooOld(int gpu, absl::string_view name, int architecture) {
  return InvalidArgument("GPU ", gpu, " (", name, ") is sm_", architecture,
                         ", and the CUDA back end needs sm_", kLeastArchitecture, " or later");
}

// As nvidia-smi writes it.
std::string FormatUuid(const cudaUUID_t& uuid) {
  const std::string hex = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  return absl::StrCat("GPU-", hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

// 0 for a GPU that cannot be opened, such as one that another process has to itself.
int64_t FreeBytes(int gpu) {
  size_t free = 0;
  size_t total = 0;
  if (cudaSetDevice(gpu) != cudaSuccess || cudaMemGetInfo(&free, &total) != cudaSuccess) return 0;
  return static_cast<int64_t>(free);
}

}  // namespace

absl::StatusOr<std::vector<GpuDescription>> ListGpus() {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  std::vector<GpuDescription> gpus;
  for (int gpu = 0; gpu < count; ++gpu) {
    cudaDeviceProp properties;
    CUDA_TRY(cudaGetDeviceProperties, &properties, gpu);
    gpus.push_back({.name = properties.name,
                    .uuid = FormatUuid(properties.uuid),
                    .architecture = ArchitectureOf(properties),
                    .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
                    .free_bytes = FreeBytes(gpu)});
  }
  const auto is_old = [](const GpuDescription& gpu) {
    return gpu.architecture < kLeastArchitecture;
  };
  if (std::ranges::all_of(gpus, is_old)) return TooOld(0, gpus[0].name, gpus[0].architecture);
  return gpus;
}

absl::StatusOr<GpuTraits> CheckGpu(int gpu) {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  if (gpu < 0 || gpu >= count) {
    return InvalidArgument("there is no GPU ", gpu, ": this process sees ", Plural(count, "GPU"));
  }
  cudaDeviceProp properties;
  CUDA_TRY(cudaGetDeviceProperties, &properties, gpu);
  const int architecture = ArchitectureOf(properties);
  if (architecture < kLeastArchitecture) return TooOld(gpu, properties.name, architecture);
  return GpuTraits{architecture, properties.multiProcessorCount};
}

}  // namespace pipeshard::cuda
