// Device memory and pinned memory: full of NaNs at first, and between pages that fault.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kAlignment = 256;
constexpr size_t kMostPoisoned = size_t{256} << 20;  // More would use up the machine's memory.
constexpr unsigned char kPoison = 0xff;

size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// The protection key of device memory; -1, which protects nothing, where the machine has none.
int DeviceKey() {
  static const int key = IntegerFromEnvironment("PIPESHARD_STANDIN_PROTECT", 0) != 0
                             ? pkey_alloc(0, PKEY_DISABLE_ACCESS)
                             : -1;
  return key;
}

// The data ends as near to the upper guard page as its alignment allows.
struct Layout {
  explicit Layout(size_t bytes)
      : usable(RoundUp(bytes, kPage)), lead(usable - RoundUp(bytes, kAlignment)) {}

  size_t usable;
  size_t lead;
};

unsigned char* Map(size_t bytes, bool pinned) {
  const Layout layout(bytes);
  void* const mapped = mmap(nullptr, layout.usable + 2 * kPage, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  unsigned char* const first = static_cast<unsigned char*>(mapped) + kPage;
  if (mprotect(first, layout.usable, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapped, layout.usable + 2 * kPage);
    return nullptr;
  }
  std::memset(first, kPoison, std::min(layout.usable, kMostPoisoned));
  std::memset(first + layout.usable - kPage, kPoison, kPage);
  if (!pinned && DeviceKey() >= 0) {
    pkey_mprotect(first, layout.usable, PROT_READ | PROT_WRITE, DeviceKey());
  }
  return first + layout.lead;
}

cudaError_t Unmap(unsigned char* data, size_t bytes) {
  const Layout layout(bytes);
  unsigned char* const first = data - layout.lead;
  if (DeviceKey() >= 0) pkey_mprotect(first, layout.usable, PROT_READ | PROT_WRITE, 0);
  const auto is_poison = [](unsigned char byte) { return byte == kPoison; };
  const bool intact = std::all_of(first, data, is_poison) &&
                      std::all_of(data + bytes, first + layout.usable, is_poison);
  munmap(first - kPage, layout.usable + 2 * kPage);
  if (intact) return cudaSuccess;
  return Refuse(absl::StrCat("something wrote outside an allocation of ", bytes, " bytes"));
}

// These calls may wait for the device, which may be waiting for a rank that this thread holds up.
cudaError_t CheckNoCollective(const char* call, int device) {
  if (DeviceCount() == 0) return Fail(cudaErrorNoDevice);
  if (TheRuntime().devices[device].nccl_operations == 0) return cudaSuccess;
  return Refuse(
      absl::StrCat(call, " may deadlock: an NCCL operation is pending on device ", device));
}

cudaError_t Allocate(const char* call, void** result, size_t bytes, bool pinned) {
  const Lock lock = LockRuntime();
  if (const cudaError_t error = CheckNoCollective(call, CurrentDevice())) return error;
  *result = nullptr;
  if (bytes == 0) return cudaSuccess;
  size_t& allocated = TheRuntime().devices[CurrentDevice()].allocated_bytes;
  if (bytes > kDeviceBytes - (pinned ? 0 : allocated)) return Fail(cudaErrorMemoryAllocation);
  *result = Map(bytes, pinned);
  if (*result == nullptr) return Fail(cudaErrorMemoryAllocation);
  if (!pinned) allocated += bytes;
  TheRuntime().allocations[reinterpret_cast<uintptr_t>(*result)] = {bytes, CurrentDevice(), pinned};
  return cudaSuccess;
}

// After an error the memory stays, since work may still use it.
cudaError_t Release(const char* call, void* data, bool pinned, bool registered) {
  if (data == nullptr) return cudaSuccess;
  Lock lock = LockRuntime();
  Runtime& runtime = TheRuntime();
  const auto found = runtime.allocations.find(reinterpret_cast<uintptr_t>(data));
  if (found == runtime.allocations.end() || found->second.pinned != pinned ||
      found->second.registered != registered) {
    return Refuse(absl::StrCat(call, " is given an address that is not its to release"));
  }
  const Allocation memory = found->second;
  if (const cudaError_t error = CheckNoCollective(call, memory.device)) return error;
  if (const cudaError_t error = Await(lock, DeviceClock(memory.device))) return error;
  runtime.allocations.erase(found);
  if (!pinned) runtime.devices[memory.device].allocated_bytes -= memory.bytes;
  return registered ? cudaSuccess : Unmap(static_cast<unsigned char*>(data), memory.bytes);
}

}  // namespace

void ActAsDevice() {
  if (DeviceKey() >= 0) pkey_set(DeviceKey(), 0);
}

const Allocation* FindAllocation(const void* data, size_t bytes) {
  const std::map<uintptr_t, Allocation>& allocations = TheRuntime().allocations;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const auto& [start, memory] = *std::prev(next);
  const size_t offset = address - start;
  return offset < memory.bytes && bytes <= memory.bytes - offset ? &memory : nullptr;
}

}  // namespace pipeshard::standin

using namespace pipeshard::standin;

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return Allocate("cudaMalloc", data, bytes, /*pinned=*/false);
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return Allocate("cudaMallocHost", data, bytes, /*pinned=*/true);
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned flags) {
  if (flags > (cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined)) {
    return Fail(cudaErrorInvalidValue);
  }
  return Allocate("cudaHostAlloc", data, bytes, /*pinned=*/true);
}

cudaError_t cudaFree(void* data) {
  return Release("cudaFree", data, /*pinned=*/false, /*registered=*/false);
}

cudaError_t cudaFreeHost(void* data) {
  return Release("cudaFreeHost", data, /*pinned=*/true, /*registered=*/false);
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned /*flags*/) {
  const Lock lock = LockRuntime();
  if (const cudaError_t error = CheckNoCollective("cudaHostRegister", CurrentDevice()))
    return error;
  if (data == nullptr || bytes == 0) return Fail(cudaErrorInvalidValue);
  if (FindAllocation(data, 1) != nullptr) return Fail(cudaErrorHostMemoryAlreadyRegistered);
  TheRuntime().allocations[reinterpret_cast<uintptr_t>(data)] = {
      .bytes = bytes, .device = CurrentDevice(), .pinned = true, .registered = true};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* data) {
  return Release("cudaHostUnregister", data, /*pinned=*/true, /*registered=*/true);
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned flags) {
  const Lock lock = LockRuntime();
  const Allocation* const memory = FindAllocation(host, 1);
  if (flags != 0 || memory == nullptr || !memory->pinned) return Fail(cudaErrorInvalidValue);
  *device = host;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (DeviceCount() == 0) return Fail(cudaErrorNoDevice);
  const Lock lock = LockRuntime();
  *total = kDeviceBytes;
  *free = kDeviceBytes - TheRuntime().devices[CurrentDevice()].allocated_bytes;
  return cudaSuccess;
}
