#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <optional>
#include <vector>

#include "pipeshard/base/check.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace pipeshard::fuzz {
namespace {

constexpr int64_t kMostOperandElements = 1 << 18;
constexpr int64_t kMostGuardedBytes = 1 << 24;

class GuardedBytes {
 public:
  GuardedBytes(int64_t bytes, bool ends_at_guard) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t room = RoundUp(bytes, page);
    length_ = room + 2 * page;
    mapping_ = mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    PIPESHARD_CHECK(mapping_ != MAP_FAILED);
    start_ = static_cast<std::byte*>(mapping_) + page;
    PIPESHARD_CHECK(room == 0 || mprotect(start_, room, PROT_READ | PROT_WRITE) == 0);
    if (ends_at_guard) start_ += room - bytes;
  }
  GuardedBytes(const GuardedBytes&) = delete;
  GuardedBytes& operator=(const GuardedBytes&) = delete;
  ~GuardedBytes() { munmap(mapping_, length_); }

  std::byte* start() const { return start_; }

 private:
  void* mapping_;
  size_t length_;
  std::byte* start_;
};

// Gives each view a slot of its own, which it fills.
std::vector<const proto::View*> SeparateViews(proto::Kernel& kernel) {
  std::vector<const proto::View*> views;
  for (auto* list : {kernel.mutable_inputs(), kernel.mutable_outputs()}) {
    for (proto::View& view : *list) {
      view.set_slot(static_cast<int>(views.size()));
      view.set_offset(0);
      views.push_back(&view);
    }
  }
  return views;
}

bool IsSmall(const proto::View* view) {
  int64_t turns = 1;
  for (const int64_t size : view->shape()) turns *= std::max<int64_t>(size, 1);
  return turns <= kMostOperandElements && ByteRange(*view).end <= kMostGuardedBytes;
}

// The last device of a small mesh that has the kernel's tile.
std::optional<MeshPlace> FindPlace(const proto::Kernel& kernel) {
  const proto::Tiles* tiles = TilesOf(kernel);
  if (tiles == nullptr) return MeshPlace();
  const bool reads_tile = kernel.has_gather() || kernel.has_cross_entropy();
  const int64_t size = (reads_tile ? kernel.inputs(0) : kernel.outputs(0)).shape(1);
  for (const MeshPlace& place :
       {MeshPlace{{4, 1}, 3}, {{1, 4}, 3}, {{2, 2}, 3}, {{2, 2}, 0}, {{2, 1, 2}, 3}, {}}) {
    if (place.Tile(*tiles).size() == size) return place;
  }
  return std::nullopt;
}

// Integers count up to `limit` again and again, since they may be indices.
void RunGuarded(const CpuKernel& kernel, const std::vector<const proto::View*>& views,
                int64_t scratch_bytes, int64_t limit, bool ends_at_guard) {
  std::deque<GuardedBytes> memory;
  std::vector<std::byte*> slots;
  for (const proto::View* view : views) {
    const int64_t bytes = ByteRange(*view).end;
    slots.push_back(memory.emplace_back(bytes, ends_at_guard).start());
    if (view->type() != proto::INT64) continue;
    auto* integers = reinterpret_cast<int64_t*>(slots.back());
    for (int64_t i = 0; i < bytes / int64_t{sizeof(int64_t)}; ++i) integers[i] = i % limit;
  }
  const GuardedBytes scratch(RoundUp(scratch_bytes, kBufferAlignment), ends_at_guard);
  const absl::Status status = kernel.Run({.slots = slots, .scratch = scratch.start()});
  PIPESHARD_CHECK(status.ok() || absl::IsInvalidArgument(status));
}

void RunIfSmall(proto::Kernel kernel, int64_t index_limit) {
  if (kernel.has_collective()) return;
  const std::vector<const proto::View*> views = SeparateViews(kernel);
  const int64_t scratch_bytes = CpuScratchBytes(kernel);
  PIPESHARD_CHECK(scratch_bytes >= 0);
  const std::optional<MeshPlace> place = FindPlace(kernel);
  if (!place || scratch_bytes > kMostGuardedBytes || !std::ranges::all_of(views, IsSmall)) return;
  PrepareThreadForKernels();
  const std::unique_ptr<CpuKernel> prepared = PrepareCpuKernel(kernel, *place);
  for (const bool ends_at_guard : {true, false}) {
    RunGuarded(*prepared, views, scratch_bytes, index_limit, ends_at_guard);
  }
  ++executed_inputs;
}

}  // namespace

absl::Status FuzzKernel(absl::string_view input) {
  proto::Kernel kernel;
  if (!Parse(input, kernel)) return InvalidArgument("no message");
  RETURN_IF_ERROR(CheckKernel(kernel));
  RunIfSmall(kernel, 1 + std::ssize(input) % 16);
  return absl::OkStatus();
}

}  // namespace pipeshard::fuzz
