// The CUDA runtime's calls for code that is compiled at run time.
#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <set>

#include "tests/runtime/cuda/standin/image.h"
#include "tests/runtime/cuda/standin/work.h"

namespace pipeshard::standin {
namespace {

// The devices on which each kernel has been loaded.
struct Kernels {
  std::mutex mutex;
  std::map<const void*, std::set<int>> devices;
};

Kernels& AllKernels() {
  static auto& kernels = *new Kernels;
  return kernels;
}

int DeviceOfThisThread() {
  int device = -1;
  cudaGetDevice(&device);
  return device;
}

bool IsLoadedHere(const void* kernel) {
  const int device = DeviceOfThisThread();
  const std::lock_guard lock(AllKernels().mutex);
  const auto found = AllKernels().devices.find(kernel);
  return found != AllKernels().devices.end() && found->second.contains(device);
}

bool RunsHere(const ImageHeader& image) {
  return image.architecture <= Architecture() &&
         (image.is_ptx != 0 || image.architecture / 10 == Architecture() / 10);
}

}  // namespace
}  // namespace pipeshard::standin

namespace standin = pipeshard::standin;

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption* /*jit*/,
                                void** /*jit_values*/, unsigned jit_options,
                                cudaLibraryOption* /*options*/, void** /*values*/,
                                unsigned library_options) {
  if (jit_options != 0 || library_options != 0) return cudaErrorNotSupported;
  if (*static_cast<const char*>(code) == '\0') return cudaErrorInvalidKernelImage;
  standin::ImageHeader header;
  std::memcpy(&header, code, sizeof(header));
  if (header.magic != standin::ImageHeader::kMagic) return cudaErrorInvalidKernelImage;
  if (!standin::RunsHere(header)) return cudaErrorNoKernelImageForDevice;
  std::string path = std::filesystem::temp_directory_path() / "pipeshard-library-XXXXXX";
  close(mkstemp(path.data()));
  std::ofstream(path).write(static_cast<const char*>(code) + sizeof(header), header.bytes);
  *library = static_cast<cudaLibrary_t>(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
  unlink(path.c_str());
  return *library != nullptr ? cudaSuccess : cudaErrorSharedObjectInitFailed;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  void* const found = dlsym(library, (std::string(standin::kHostKernelPrefix) + name).c_str());
  if (found == nullptr) return cudaErrorSymbolNotFound;
  *kernel = static_cast<cudaKernel_t>(found);
  const std::lock_guard lock(standin::AllKernels().mutex);
  standin::AllKernels().devices.try_emplace(found);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const int device = standin::DeviceOfThisThread();
  const std::lock_guard lock(standin::AllKernels().mutex);
  const auto found = standin::AllKernels().devices.find(kernel);
  if (found == standin::AllKernels().devices.end()) return cudaErrorInvalidDeviceFunction;
  found->second.insert(device);
  *attributes = {};
  attributes->maxThreadsPerBlock = static_cast<const standin::HostKernel*>(kernel)->most_threads;
  return cudaSuccess;
}

// Of the memory behind a pointer, it knows only that the kernel touches the first byte.
cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  if (!standin::IsLoadedHere(function)) {
    standin::Violation("a launch would have to load its kernel on the device");
    return cudaErrorInvalidDeviceFunction;
  }
  const auto& kernel = *static_cast<const standin::HostKernel*>(function);
  if (grid.y * grid.z * block.y * block.z != 1 || shared_bytes != 0) return cudaErrorNotSupported;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 ||
      block.x > static_cast<unsigned>(kernel.most_threads)) {
    return cudaErrorInvalidConfiguration;
  }
  std::vector<uint64_t> values(kernel.count);
  std::vector<standin::Access> accesses;
  for (int i = 0; i < kernel.count; ++i) {
    const auto [bytes, use] = kernel.parameters[i];
    if (bytes > static_cast<int>(sizeof(uint64_t))) return cudaErrorNotSupported;
    std::memcpy(&values[i], arguments[i], bytes);
    if (use == standin::HostKernel::kNumber) continue;
    accesses.push_back(
        {reinterpret_cast<void*>(values[i]), 1, use == standin::HostKernel::kWrites});
  }
  return standin::Enqueue(
      stream, "a generated kernel", std::move(accesses),
      [run = kernel.run, values, grid, block] { run(values.data(), grid.x, block.x); });
}
