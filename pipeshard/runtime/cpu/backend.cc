#include "pipeshard/runtime/cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/cpu/arena.h"
#include "pipeshard/runtime/cpu/communicator.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"
#include "pipeshard/runtime/cpu/stream.h"
#include "pipeshard/runtime/cpu/task.h"
#include "pipeshard/runtime/transport/local_transport.h"

namespace pipeshard {
namespace {

using Step = CpuOperation::Step;

constexpr std::chrono::microseconds kSpinTime(50);

// What the devices of a host share.
struct Host {
  CpuOptions options;
  TaskCache tasks;
  LocalTransport local;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(Host& host, Arena arena)
      : host_(host),
        arena_(std::move(arena)),
        doorbell_(host.options.cores_are_shared ? std::chrono::microseconds(0) : kSpinTime) {}

  std::byte* arena() const override { return arena_.get(); }

  absl::StatusOr<std::byte*> ReplaceWorkspace(int64_t bytes) override {
    workspace_.reset();
    ASSIGN_OR_RETURN(workspace_, ReserveArena(bytes));
    return workspace_.get();
  }

  absl::Status CopyIn(absl::Span<const std::byte> host, std::byte* target) override {
    std::copy(host.begin(), host.end(), target);
    return absl::OkStatus();
  }

  absl::Status CopyOut(const std::byte* source, absl::Span<std::byte> host) override {
    std::copy_n(source, host.size(), host.begin());
    return absl::OkStatus();
  }

  Stream& AddStream(int capacity) override { return streams_.emplace_back(capacity, next_ticket_); }

  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<CpuEvent>(); }

  std::unique_ptr<Communicator> CreateCommunicator(CommunicatorSpec spec) override {
    return std::make_unique<CpuCommunicator>(
        Peers(std::move(spec), host_.local, host_.options.network, doorbell_),
        host_.options.collectives);
  }

  std::unique_ptr<Operation> PrepareTask(KernelRun kernels, TaskArguments arguments) override {
    return host_.tasks.Prepare(kernels, std::move(arguments));
  }

  void ForgetUnusedTasks() override { host_.tasks.ForgetUnused(); }

  absl::Status FinishLoading() override { return absl::OkStatus(); }
  absl::Status Connect(const CommunicatorKeys& /*keys*/) override { return absl::OkStatus(); }

  absl::Status Synchronize() override {
    if (error_.ok()) error_ = Drain();
    return error_;
  }

  void Abort() override {
    aborted_ = true;
    doorbell_.Ring();
  }

  int64_t progress() const override { return progress_.load(std::memory_order_relaxed); }
  const std::string* running() const override { return running_.load(std::memory_order_acquire); }

 private:
  absl::Status Drain() {
    while (std::any_of(streams_.begin(), streams_.end(), std::not_fn(&CpuStream::empty))) {
      const uint64_t rings = doorbell_.rings();
      if (aborted_) return absl::AbortedError(DescribeUnfinished());
      ASSIGN_OR_RETURN(const bool moved, AdvanceTransfers());
      if (moved) continue;
      if (CpuStream* stream = NextToCompute()) {
        RETURN_IF_ERROR(RunKernel(*stream));
      } else {
        doorbell_.Wait(rings);
      }
    }
    return absl::OkStatus();
  }

  // Tries once the front of each stream that is not a task. Returns whether any moved.
  absl::StatusOr<bool> AdvanceTransfers() {
    bool moved = false;
    for (CpuStream& stream : streams_) {
      if (stream.empty() || stream.front().computes()) continue;
      const bool is_transfer = stream.front().operation != nullptr;
      ASSIGN_OR_RETURN(const Step step, stream.Advance());
      if (step == Step::kBlocked) continue;
      moved = true;
      if (is_transfer) progress_.fetch_add(1, std::memory_order_relaxed);
    }
    return moved;
  }

  // Of the tasks that can run, the one that was enqueued first.
  CpuStream* NextToCompute() {
    CpuStream* first = nullptr;
    for (CpuStream& stream : streams_) {
      if (stream.empty() || !stream.front().computes()) continue;
      if (first == nullptr || stream.front().ticket < first->front().ticket) first = &stream;
    }
    return first;
  }

  absl::Status RunKernel(CpuStream& stream) {
    running_.store(stream.front().name, std::memory_order_release);
    absl::Status status = stream.Advance().status();
    running_.store(nullptr, std::memory_order_release);
    progress_.fetch_add(1, std::memory_order_relaxed);
    return status;
  }

  // In the order of enqueueing, because the earliest is what the others wait behind.
  std::string DescribeUnfinished() const {
    std::map<int64_t, std::string> texts;
    for (const CpuStream& stream : streams_) {
      if (stream.empty() || stream.front().operation == nullptr) continue;
      const CpuStream::Entry& entry = stream.front();
      const std::string ranks = entry.operation->MissingRanks();
      texts[entry.ticket] =
          absl::StrCat(*entry.name, ranks.empty() ? " is unfinished" : " waits for ", ranks);
    }
    return absl::StrJoin(texts, "; ",
                         [](std::string* out, const auto& text) { out->append(text.second); });
  }

  Host& host_;
  Arena arena_;
  Arena workspace_;
  Doorbell doorbell_;
  std::deque<CpuStream> streams_;
  int64_t next_ticket_ = 0;
  absl::Status error_;
  std::atomic<bool> aborted_ = false;
  std::atomic<int64_t> progress_ = 0;
  std::atomic<const std::string*> running_ = nullptr;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options) : host_{.options = options} {}

  absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int /*index*/,
                                                       int64_t arena_bytes) override {
    ASSIGN_OR_RETURN(Arena arena, ReserveArena(arena_bytes));
    PrepareThreadForKernels();
    return std::make_unique<CpuDevice>(host_, std::move(arena));
  }

  CommunicatorKeys keys() const override { return {}; }

 private:
  Host host_;
};

}  // namespace

std::unique_ptr<Backend> CreateCpuBackend(const CpuOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace pipeshard
