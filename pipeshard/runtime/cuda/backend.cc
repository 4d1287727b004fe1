#include "pipeshard/runtime/cuda/backend.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "pipeshard/base/units.h"
#include "pipeshard/runtime/cuda/backoff.h"
#include "pipeshard/runtime/cuda/communicator_context.h"
#include "pipeshard/runtime/cuda/copier.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/host.h"
#include "pipeshard/runtime/cuda/nccl_ranks.h"
#include "pipeshard/runtime/cuda/stream_set.h"
#include "pipeshard/runtime/cuda/uploads.h"

namespace pipeshard::cuda {
namespace {

using Step = CudaOperation::Step;

constexpr std::chrono::microseconds kDoorbellSpin(50);
// How long the kernels that were issued before a failure may take to end.
constexpr std::chrono::seconds kSettleTime(10);
// For the kernels that libraries load, and for graphs.
constexpr int64_t kLibraryBytes = int64_t{1} << 30;

absl::Status ExplainShortage(const absl::Status& error, int gpu, int64_t bytes) {
  size_t free = 0;
  size_t total = 0;
  if (!absl::IsResourceExhausted(error) || cudaMemGetInfo(&free, &total) != cudaSuccess) {
    return At(absl::StrCat("GPU ", gpu), error);
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot reserve ", FormatBytes(bytes), " of memory: GPU ", gpu, " has ",
                   FormatBytes(static_cast<int64_t>(free)),
                   " free; use more GPUs, more microbatches or a smaller batch"));
}

class CudaDevice final : public Device, private CommunicatorContext {
 public:
  CudaDevice(Host& host, int gpu, GpuTraits traits)
      : host_(host),
        gpu_(gpu),
        holdings_(std::make_unique<Holdings>(gpu, traits)),
        doorbell_(host.options().cores_are_shared ? std::chrono::microseconds(0) : kDoorbellSpin),
        streams_(holdings_->resources),
        nccl_(*this) {}

  // Memory under a kernel that never ends cannot be freed, and the attempt would hang.
  ~CudaDevice() override {
    if (!PollFor(kSettleTime, [this] { return !resources().IsBusy(); })) {
      static_cast<void>(holdings_.release());
    }
    host_.Release(std::move(holdings_), uses_nccl_);
  }

  absl::Status Reserve(int64_t arena_bytes) {
    ASSIGN_OR_RETURN(arena_, resources().AllocateOnDevice(arena_bytes));
    ASSIGN_OR_RETURN(fault_, resources().AllocateOnDevice(sizeof(Fault)));
    ASSIGN_OR_RETURN(copier_, Copier::Create(resources(), arena_bytes));
    RETURN_IF_ERROR(copier_->Clear(arena_, arena_bytes));
    return copier_->Clear(fault_, sizeof(Fault));
  }

  std::byte* arena() const override { return arena_; }

  absl::StatusOr<std::byte*> ReplaceWorkspace(int64_t bytes) override {
    RETURN_IF_ERROR(copier_->Flush());
    if (workspace_ != nullptr)
      RETURN_IF_ERROR(resources().Free(std::exchange(workspace_, nullptr)));
    const absl::StatusOr<std::byte*> memory = resources().AllocateOnDevice(bytes);
    if (!memory.ok()) {
      cudaGetLastError();  // Or the check of the next launch would find it.
      return ExplainShortage(memory.status(), gpu_, bytes);
    }
    workspace_ = *memory;
    RETURN_IF_ERROR(copier_->Clear(workspace_, bytes));
    return workspace_;
  }

  absl::Status CopyIn(absl::Span<const std::byte> host, std::byte* target) override {
    return copier_->In(host, target);
  }

  absl::Status CopyOut(const std::byte* source, absl::Span<std::byte> host) override {
    return copier_->Out(source, host);
  }

  absl::Status ReserveUploads(int64_t bytes, int64_t spared_bytes) override {
    size_t free = 0;
    size_t total = 0;
    RETURN_IF_ERROR(resources().MakeCurrent());
    CUDA_TRY(cudaMemGetInfo, &free, &total);
    const bool fits = 2 * bytes + spared_bytes + kLibraryBytes <= static_cast<int64_t>(free);
    if (!fits || bytes == 0 || !UsesFastPath("uploads")) return absl::OkStatus();
    ASSIGN_OR_RETURN(uploads_, Uploads::Create(resources(), *copier_, bytes));
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(absl::Span<const std::byte> host) override {
    if (uploads_ == nullptr) return nullptr;
    return uploads_->Begin(host);
  }

  Stream& AddStream(int capacity) override { return streams_.Add(capacity, error_); }

  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<CudaEvent>(); }

  std::unique_ptr<Communicator> CreateCommunicator(CommunicatorSpec spec) override {
    if (spec.members.size() == 1 || std::ranges::all_of(spec.members, &Member::is_gpu)) {
      return CreateNcclCommunicator(std::move(spec));
    }
    return CreateMixedCommunicator(std::move(spec), *this);
  }

  std::unique_ptr<Operation> PrepareTask(KernelRun kernels, TaskArguments arguments) override {
    error_.Update(resources().MakeCurrent());
    if (error_.ok()) {
      auto task = holdings_->tasks.Prepare(kernels, arguments, reinterpret_cast<Fault*>(fault_));
      if (task.ok()) return *std::move(task);
      error_ = task.status();
    }
    return std::make_unique<TaskOperation>(std::make_shared<Kernels>(),
                                           std::vector<TaskOperation::Piece>(),
                                           /*first_reporter=*/0);
  }

  void ForgetUnusedTasks() override {
    error_.Update(resources().MakeCurrent());
    holdings_->tasks.ForgetUnused();
  }

  absl::Status FinishLoading() override {
    if (error_.ok()) error_ = copier_->Flush();
    return error_;
  }

  absl::Status Connect(const CommunicatorKeys& keys) override {
    error_.Update(resources().MakeCurrent());
    if (error_.ok()) error_ = nccl_.Connect(keys, aborted_);
    if (!error_.ok()) nccl_.Abort();
    return error_;
  }

  std::vector<std::string> notes() const override { return holdings_->tasks.notes(); }

  absl::Status Synchronize() override {
    error_.Update(resources().MakeCurrent());
    if (error_.ok()) error_ = Drain();
    if (error_.ok()) error_ = CheckFault();
    streams_.Clear();
    if (!error_.ok()) nccl_.Abort();
    return error_;
  }

  void Abort() override {
    aborted_ = true;
    doorbell_.Ring();
  }

  int64_t progress() const override { return streams_.progress() + nccl_.progress(); }
  const std::string* running() const override { return streams_.running(); }

 private:
  const CpuOptions& host_options() const override { return host_.options(); }
  LocalTransport& local_transport() override { return host_.local_transport(); }
  Doorbell& doorbell() override { return doorbell_; }
  Resources& resources() override { return holdings_->resources; }
  void FailLoading(absl::Status error) override { error_.Update(std::move(error)); }

  std::unique_ptr<Communicator> CreateNcclCommunicator(CommunicatorSpec spec) override {
    const bool has_peers = spec.members.size() > 1;
    if (has_peers && !std::exchange(uses_nccl_, true)) host_.AddNcclUser();
    if (has_peers && spec.rank == 0) {
      absl::StatusOr<std::string> key = CreateNcclKey();
      error_.Update(key.status());
      if (key.ok()) host_.AddKey(spec.id, *std::move(key));
    }
    return nccl_.Create(std::move(spec));
  }

  absl::Status Drain() {
    RETURN_IF_ERROR(copier_->Flush());
    RETURN_IF_ERROR(streams_.Begin());
    Backoff backoff(/*may_spin=*/!host_.options().cores_are_shared);
    while (true) {
      const uint64_t rings = doorbell_.rings();
      if (aborted_ && !streams_.is_finished()) {
        return absl::AbortedError(streams_.DescribeUnfinished());
      }
      ASSIGN_OR_RETURN(const Step step, streams_.Advance());
      if (step == Step::kIssued) return absl::OkStatus();
      if (step == Step::kMoved) {
        backoff.Reset();
      } else if (step == Step::kBlocked) {
        doorbell_.Wait(rings);
      } else if (const absl::Status state = nccl_.Poll(); !state.ok()) {
        return At(streams_.DescribeUnfinished(), state);
      } else {
        backoff.Pause();
      }
    }
  }

  absl::Status CheckFault() {
    Fault fault;
    RETURN_IF_ERROR(copier_->Out(fault_, {reinterpret_cast<std::byte*>(&fault), sizeof(fault)}));
    return fault.reporter == 0 ? absl::OkStatus() : streams_.DescribeFault(fault);
  }

  Host& host_;
  const int gpu_;
  std::unique_ptr<Holdings> holdings_;
  std::byte* arena_ = nullptr;
  std::byte* workspace_ = nullptr;
  std::byte* fault_ = nullptr;
  std::unique_ptr<Copier> copier_;
  std::unique_ptr<Uploads> uploads_;
  Doorbell doorbell_;
  StreamSet streams_;
  NcclRanks nccl_;
  bool uses_nccl_ = false;
  absl::Status error_;
  std::atomic<bool> aborted_ = false;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const CudaOptions& options, std::vector<GpuTraits> traits)
      : gpus_(options.gpus), traits_(std::move(traits)), host_(options.host) {}

  absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int index, int64_t arena_bytes) override {
    if (index < 0 || index >= std::ssize(gpus_)) {
      return InvalidArgument("there is no device ", index, " on a host with ",
                             Plural(std::ssize(gpus_), "GPU"));
    }
    auto device = std::make_unique<CudaDevice>(host_, gpus_[index], traits_[index]);
    if (const absl::Status reserved = device->Reserve(arena_bytes); !reserved.ok()) {
      return ExplainShortage(reserved, gpus_[index], arena_bytes);
    }
    return device;
  }

  CommunicatorKeys keys() const override { return host_.keys(); }

 private:
  const std::vector<int> gpus_;
  const std::vector<GpuTraits> traits_;
  Host host_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const CudaOptions& options) {
  std::vector<GpuTraits> traits;
  for (const int gpu : options.gpus) {
    ASSIGN_OR_RETURN(traits.emplace_back(), CheckGpu(gpu));
  }
  return std::make_unique<CudaBackend>(options, std::move(traits));
}

}  // namespace pipeshard::cuda
