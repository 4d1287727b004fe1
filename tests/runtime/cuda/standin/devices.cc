// The machine has $PIPESHARD_STANDIN_GPUS devices, of which $CUDA_VISIBLE_DEVICES picks by number.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {
namespace {

constexpr int kMultiprocessors = 132;

thread_local int current_device = 0;

std::vector<int> ListVisibleDevices() {
  const int count = IntegerFromEnvironment("PIPESHARD_STANDIN_GPUS", 4);
  std::vector<int> visible;
  const char* const chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (chosen == nullptr) {
    visible.resize(count);
    std::iota(visible.begin(), visible.end(), 0);
    return visible;
  }
  // The list ends at its first invalid entry.
  for (const absl::string_view entry : absl::StrSplit(chosen, ',')) {
    int device = 0;
    if (!absl::SimpleAtoi(entry, &device) || device < 0 || device >= count) break;
    if (std::count(visible.begin(), visible.end(), device) > 0) return {};
    visible.push_back(device);
  }
  return visible;
}

const std::vector<int>& VisibleDevices() {
  static const auto* const visible = new std::vector<int>(ListVisibleDevices());
  return *visible;
}

cudaError_t CheckDevice(int device) {
  if (DeviceCount() == 0) return Fail(cudaErrorNoDevice);
  return device >= 0 && device < DeviceCount() ? cudaSuccess : Fail(cudaErrorInvalidDevice);
}

}  // namespace

int IntegerFromEnvironment(const char* name, int otherwise) {
  const char* const text = std::getenv(name);
  int value = 0;
  return text != nullptr && absl::SimpleAtoi(text, &value) ? value : otherwise;
}

uint32_t Seed() { return IntegerFromEnvironment("PIPESHARD_STANDIN_SEED", 1); }
int Architecture() { return IntegerFromEnvironment("PIPESHARD_STANDIN_ARCHITECTURE", 90); }
int DeviceCount() { return static_cast<int>(VisibleDevices().size()); }
int CurrentDevice() { return current_device; }

std::string DeviceUuid(int device) {
  return "stand-in device" + std::string(1, static_cast<char>(VisibleDevices()[device]));
}

}  // namespace pipeshard::standin

using namespace pipeshard::standin;

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = DeviceCount();
  return CheckDevice(0);
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = CheckDevice(device)) return error;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return CheckDevice(current_device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t error = CheckDevice(device)) return error;
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "Stand-in GPU");
  DeviceUuid(device).copy(properties->uuid.bytes, sizeof(properties->uuid.bytes));
  properties->totalGlobalMem = kDeviceBytes;
  properties->major = Architecture() / 10;
  properties->minor = Architecture() % 10;
  properties->multiProcessorCount = kMultiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->sharedMemPerBlock = size_t{48} << 10;
  properties->pciBusID = VisibleDevices()[device];
  properties->unifiedAddressing = 1;
  properties->canMapHostMemory = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, device)) return error;
  const std::map<cudaDeviceAttr, int> values = {
      {cudaDevAttrComputeCapabilityMajor, properties.major},
      {cudaDevAttrComputeCapabilityMinor, properties.minor},
      {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
      {cudaDevAttrWarpSize, properties.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, properties.maxThreadsPerBlock},
      {cudaDevAttrMaxPitch, INT32_MAX},
      {cudaDevAttrPciBusId, properties.pciBusID},
      {cudaDevAttrUnifiedAddressing, properties.unifiedAddressing},
      {cudaDevAttrCanMapHostMemory, properties.canMapHostMemory}};
  const auto found = values.find(attribute);
  if (found == values.end()) return Refuse("the stand-in lacks that attribute of a device");
  *value = found->second;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock = LockRuntime();
  return Await(lock, DeviceClock(current_device));
}
