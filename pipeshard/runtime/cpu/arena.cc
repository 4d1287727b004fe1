#include "pipeshard/runtime/cpu/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

constexpr int64_t kBytesBetweenChecks = int64_t{64} << 20;

absl::Status Shortage(int64_t bytes, absl::string_view cause) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot reserve ", FormatBytes(bytes), " of memory: ", cause,
                   "; use more hosts, more microbatches or a smaller batch"));
}

absl::Status CheckRoom(int64_t bytes, int64_t touched) {
  const FreeMemory room = FindFreeMemory();
  if (room.bytes >= bytes - touched) return absl::OkStatus();
  return Shortage(bytes,
                  absl::StrCat(room.owner, " has ", FormatBytes(room.bytes + touched), " free"));
}

}  // namespace

void ArenaUnmapper::operator()(std::byte* start) const { munmap(start, bytes); }

absl::StatusOr<Arena> ReserveArena(int64_t bytes) {
  RETURN_IF_ERROR(CheckRoom(bytes, 0));
  const size_t length = std::max<int64_t>(bytes, 1);
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return Shortage(bytes, ErrnoMessage("mmap"));
  Arena arena(static_cast<std::byte*>(start), ArenaUnmapper{length});
  madvise(start, length, MADV_HUGEPAGE);

  // Linux grants mappings that it cannot back, and kills the process that touches them. Other
  // devices and workers fill theirs at the same time, so one look beforehand is not enough.
  const int64_t page = sysconf(_SC_PAGESIZE);
  for (int64_t offset = 0; offset < bytes; offset += page) {
    if (offset > 0 && offset % kBytesBetweenChecks == 0) RETURN_IF_ERROR(CheckRoom(bytes, offset));
    arena.get()[offset] = std::byte{0};
  }
  return arena;
}

}  // namespace pipeshard
