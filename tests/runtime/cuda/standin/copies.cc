// Copies and fills. The calls without "Async" wait no more than the manual promises.
#include <cstring>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {
namespace {

enum class Memory { kPageable, kPinned, kDevice };

struct Rows {
  Rows(const void* start, size_t row_pitch, size_t row_bytes, size_t row_count)
      : data(static_cast<char*>(const_cast<void*>(start))),
        pitch(row_pitch),
        width(row_bytes),
        height(row_count) {}

  bool empty() const { return width == 0 || height == 0; }
  bool HasValidPitch() const { return width <= pitch && (height <= 1 || pitch <= INT32_MAX); }
  char* row(size_t index) const { return data + index * pitch; }

  char* data;
  size_t pitch;
  size_t width;
  size_t height;
};

Memory MemoryOf(const Rows& rows) {
  const Allocation* const memory = FindAllocation(rows.data, 1);
  if (memory == nullptr) return Memory::kPageable;
  return memory->pinned ? Memory::kPinned : Memory::kDevice;
}

void Declare(const Rows& rows, bool writes, std::vector<Access>& accesses) {
  if (MemoryOf(rows) == Memory::kPageable) return;
  if (rows.pitch == rows.width) {
    accesses.push_back({rows.data, rows.width * rows.height, writes});
    return;
  }
  for (size_t i = 0; i < rows.height; ++i) accesses.push_back({rows.row(i), rows.width, writes});
}

void CopyRows(const Rows& target, const Rows& source) {
  for (size_t i = 0; i < target.height; ++i)
    std::memcpy(target.row(i), source.row(i), target.width);
}

std::string Snapshot(const Rows& rows) {
  std::string bytes(rows.width * rows.height, '\0');
  CopyRows(Rows(bytes.data(), rows.width, rows.width, rows.height), rows);
  return bytes;
}

cudaError_t CheckCopy(const char* call, const Rows& target, const Rows& source,
                      cudaMemcpyKind kind) {
  if (!target.HasValidPitch() || !source.HasValidPitch()) return Fail(cudaErrorInvalidPitchValue);
  const bool from_device = MemoryOf(source) == Memory::kDevice;
  const bool to_device = MemoryOf(target) == Memory::kDevice;
  const cudaMemcpyKind real_kind =
      from_device ? (to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
                  : (to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
  if (kind != cudaMemcpyDefault && kind != real_kind) {
    return Refuse(absl::StrCat(call, " is given addresses that do not fit its direction"));
  }
  if (source.data < target.data + target.width && target.data < source.data + source.width) {
    return Refuse(absl::StrCat(call, " is given ranges that overlap"));
  }
  return cudaSuccess;
}

// Whether only a host that is too early could change the rows before work that is issued now.
bool IsSettled(const Rows& rows) {
  const size_t span = (rows.height - 1) * rows.pitch + rows.width;
  return TheRuntime().host_functions == 0 && FindConflict({rows.data, span}, {}) == nullptr;
}

Work CopyWork(const char* call, const Rows& target, const Rows& source) {
  Work work = {.name = call, .run = [=] { CopyRows(target, source); }};
  Declare(source, /*writes=*/false, work.accesses);
  Declare(target, /*writes=*/true, work.accesses);
  if (MemoryOf(source) == Memory::kPageable) {
    work.run = [=, staged = Snapshot(source)] {
      CopyRows(target, Rows(staged.data(), source.width, source.width, source.height));
    };
  } else if (MemoryOf(source) == Memory::kPinned && IsSettled(source)) {
    work.run = [=, issued = Snapshot(source)] {
      if (Snapshot(source) != issued) {
        Violation(absl::StrCat("the host changed pinned memory before ", call, " had read it"));
      }
      CopyRows(target, source);
    };
  }
  return work;
}

cudaError_t CopyAsync(const char* call, const Rows& target, const Rows& source, cudaMemcpyKind kind,
                      cudaStream_t stream) {
  if (target.empty()) return StickyError();
  const Lock lock = LockRuntime();
  if (const cudaError_t error = CheckCopy(call, target, source, kind)) return error;
  if (MemoryOf(target) == Memory::kPageable || MemoryOf(source) == Memory::kPageable) {
    return Refuse(absl::StrCat(call, " is given pageable memory, so it may wait for the stream"));
  }
  return SubmitOnCurrentDevice(stream, CopyWork(call, target, source));
}

cudaError_t Copy(const char* call, const Rows& target, const Rows& source, cudaMemcpyKind kind) {
  if (target.empty()) return StickyError();
  Lock lock = LockRuntime();
  if (const cudaError_t error = CheckCopy(call, target, source, kind)) return error;
  if (const cudaError_t error = SubmitOnCurrentDevice(nullptr, CopyWork(call, target, source))) {
    return error;
  }
  // From pageable memory, it returns once the bytes are staged, maybe before they have arrived.
  if (MemoryOf(target) == Memory::kDevice && MemoryOf(source) != Memory::kPinned)
    return cudaSuccess;
  const Clock clock = FindStream(nullptr)->clock;
  const cudaError_t error = Await(lock, clock);
  // Even after an error, the caller's memory is not written once the call has returned.
  TheRuntime().progressed.wait(lock, [&] { return HasFinished(clock); });
  return error;
}

cudaError_t Fill(const Rows& target, int value, cudaStream_t stream) {
  if (target.empty()) return StickyError();
  const Lock lock = LockRuntime();
  if (!target.HasValidPitch()) return Fail(cudaErrorInvalidValue);
  if (MemoryOf(target) == Memory::kPageable) return Refuse("cudaMemset is given pageable memory");
  Work work = {.name = "cudaMemset", .run = [=] {
                 for (size_t i = 0; i < target.height; ++i) {
                   std::memset(target.row(i), value, target.width);
                 }
               }};
  Declare(target, /*writes=*/true, work.accesses);
  return SubmitOnCurrentDevice(stream, std::move(work));
}

}  // namespace
}  // namespace pipeshard::standin

using namespace pipeshard::standin;

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return Copy("cudaMemcpy", {target, bytes, bytes, 1}, {source, bytes, bytes, 1}, kind);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return CopyAsync("cudaMemcpyAsync", {target, bytes, bytes, 1}, {source, bytes, bytes, 1}, kind,
                   stream);
}

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return CopyAsync("cudaMemcpy2DAsync", {target, target_pitch, width, height},
                   {source, source_pitch, width, height}, kind, stream);
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return Fill({target, bytes, bytes, 1}, value, nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return Fill({target, bytes, bytes, 1}, value, stream);
}

cudaError_t cudaMemset2DAsync(void* target, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  return Fill({target, pitch, width, height}, value, stream);
}
