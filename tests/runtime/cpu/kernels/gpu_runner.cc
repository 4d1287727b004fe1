#include "tests/runtime/cpu/kernels/gpu_runner.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard {
namespace {

constexpr int64_t kLeastArenaBytes = int64_t{8} << 20;
constexpr int64_t kMostPoisonBytes = int64_t{1} << 20;
constexpr int64_t kGpuGuardBytes = kCudaScratchAlignment;

// NaN in each float type.
absl::Span<const std::byte> Poison(int64_t bytes) {
  static const std::vector<std::byte> poison(kMostPoisonBytes, std::byte{0xff});
  return absl::MakeConstSpan(poison).first(std::min(bytes, kMostPoisonBytes));
}

bool SumsInAnyOrder(const proto::Kernel& kernel) {
  return kernel.has_attention_gradient() && !kernel.attention_gradient().deterministic() &&
         AttentionViews(kernel).statistics != nullptr;
}

}  // namespace

// Offsets in the arena. The scratch lies between two guards, and the slots follow. Each slot has
// only the alignment that a plan promises.
struct GpuRunner::Layout {
  Layout(const proto::Kernel& kernel, const Buffers& buffers)
      : scratch_end(kGpuGuardBytes + CudaScratchBytes(kernel)), end(scratch_end + kGpuGuardBytes) {
    for (const std::vector<std::byte>& buffer : buffers) {
      slots.push_back(RoundUp(end, 2 * kBufferAlignment) + kBufferAlignment);
      end = slots.back() + std::ssize(buffer);
    }
  }

  int64_t scratch_end;
  int64_t end;
  std::vector<int64_t> slots;
};

absl::StatusOr<std::unique_ptr<GpuRunner>> GpuRunner::Create() {
  ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
  RETURN_IF_ERROR(module->ListGpus().status());
  auto runner = std::make_unique<GpuRunner>();
  ASSIGN_OR_RETURN(runner->backend_, module->CreateBackend({.gpus = {0}}));
  return runner;
}

absl::Status GpuRunner::Run(const proto::Kernel& kernel, Buffers& buffers, int64_t first_row,
                            const MeshPlace& place) {
  const Layout layout(kernel, buffers);
  RETURN_IF_ERROR(Reserve(layout.end));
  const int64_t capacity = std::exchange(capacity_, 0);
  // The device rounds the scratch's address up, to the end of the first guard.
  TaskArguments arguments = {
      .scratch = device_->arena() + kBufferAlignment, .first_row = first_row, .place = place};
  for (const int64_t offset : layout.slots) arguments.slots.push_back(device_->arena() + offset);
  KeptKernel& kept = kernels_.emplace_back();
  kept.kernel = kernel;
  const std::unique_ptr<Operation> task = device_->PrepareTask({&kept.address, 1}, arguments);
  RETURN_IF_ERROR(device_->FinishLoading());
  RETURN_IF_ERROR(device_->Connect({}));

  ASSIGN_OR_RETURN(const Buffers first_run, RunOnce(*task, layout, buffers));
  ASSIGN_OR_RETURN(buffers, RunOnce(*task, layout, buffers));
  EXPECT_TRUE(buffers == first_run || SumsInAnyOrder(kernel)) << "the second run gave other bits";
  capacity_ = capacity;
  return absl::OkStatus();
}

absl::Status GpuRunner::Reserve(int64_t bytes) {
  if (bytes <= capacity_) return absl::OkStatus();
  device_.reset();
  capacity_ = 0;
  bytes = std::max(2 * bytes, kLeastArenaBytes);
  ASSIGN_OR_RETURN(device_, backend_->CreateDevice(0, bytes));
  stream_ = &device_->AddStream(1);
  capacity_ = bytes;
  return absl::OkStatus();
}

absl::StatusOr<Buffers> GpuRunner::RunOnce(Operation& task, const Layout& layout, Buffers buffers) {
  std::byte* const arena = device_->arena();
  RETURN_IF_ERROR(device_->CopyIn(Poison(layout.scratch_end), arena));
  RETURN_IF_ERROR(device_->CopyIn(Poison(kGpuGuardBytes), arena + layout.scratch_end));
  for (size_t i = 0; i < buffers.size(); ++i) {
    RETURN_IF_ERROR(device_->CopyIn(buffers[i], arena + layout.slots[i]));
  }
  static const std::string name = "the task";
  stream_->Enqueue(task, name);
  RETURN_IF_ERROR(device_->Synchronize());
  for (size_t i = 0; i < buffers.size(); ++i) {
    RETURN_IF_ERROR(device_->CopyOut(arena + layout.slots[i], absl::MakeSpan(buffers[i])));
  }
  for (const int64_t offset : {int64_t{0}, layout.scratch_end}) {
    std::vector<std::byte> guard(kGpuGuardBytes);
    RETURN_IF_ERROR(device_->CopyOut(arena + offset, absl::MakeSpan(guard)));
    EXPECT_TRUE(Poison(kGpuGuardBytes) == guard) << "the kernel wrote outside its scratch";
  }
  return buffers;
}

}  // namespace pipeshard
