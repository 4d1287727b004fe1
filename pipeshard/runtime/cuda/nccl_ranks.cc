#include "pipeshard/runtime/cuda/nccl_ranks.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "pipeshard/runtime/cuda/backoff.h"
#include "pipeshard/runtime/cuda/driver/check.h"
#include "pipeshard/runtime/cuda/nccl_batch.h"

namespace pipeshard::cuda {
namespace {

using enum Collective::Kind;
using Step = CudaOperation::Step;

// How long a communicator that is being destroyed may take to send off what it still holds.
constexpr std::chrono::seconds kFlushTime(1);
constexpr size_t kMostRanksInMessage = 8;

absl::Status Await(const std::atomic<bool>& aborted,
                   absl::FunctionRef<absl::StatusOr<bool>()> is_done) {
  for (Backoff backoff(/*may_spin=*/false); !aborted; backoff.Pause()) {
    ASSIGN_OR_RETURN(const bool done, is_done());
    if (done) return absl::OkStatus();
  }
  return absl::AbortedError("aborted");
}

}  // namespace

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(CommunicatorSpec spec, NcclRanks& ranks);
  ~NcclCommunicator() override;

  std::unique_ptr<Operation> Prepare(absl::Span<const Collective> batch) override;
  std::unique_ptr<Operation> PrepareCounted(const CountedAllToAll& exchange) override;

  // The first puts a copy to the host on the stream. The second gives nothing until that is done.
  absl::Status FetchCounts(const CountedAllToAll& exchange, cudaStream_t stream);
  absl::StatusOr<std::optional<NcclBatch>> LowerCounted(const CountedAllToAll& exchange) const;

  absl::Status Connect(const CommunicatorKeys& keys, const std::atomic<bool>& aborted);
  // Whether its last call has returned in the background too.
  absl::StatusOr<bool> IsReady() const;
  // The other ranks that take part in the calls; or, without any, all other ranks.
  std::string PeersOf(absl::Span<const NcclCall> calls) const;

  ncclComm_t handle() const { return handle_; }
  ncclComm_t Release() { return std::exchange(handle_, nullptr); }

 private:
  using Link = std::pair<Collective::Kind, int>;  // A send or a receive, and its peer.

  absl::StatusOr<NcclBatch> Lower(absl::Span<const Collective> batch);
  absl::Status ReserveForCounts();
  absl::Status Join(const CommunicatorKeys& keys, const std::atomic<bool>& aborted);
  absl::Status WarmUp(const std::atomic<bool>& aborted);

  const CommunicatorSpec spec_;
  NcclRanks& ranks_;
  ncclComm_t handle_ = nullptr;
  // Shared by its operations, which run one at a time.
  std::byte* staging_ = nullptr;
  int64_t staging_bytes_ = 0;
  absl::Span<int64_t> counts_;  // Pinned.
  cudaEvent_t counts_came_ = nullptr;
  std::set<Link> links_;
  std::vector<NcclCall> warming_calls_;  // One byte over each link that is not connected yet.
  std::byte* warming_bytes_ = nullptr;   // One for each rank.
};

namespace {

class NcclOperation final : public CudaOperation {
 public:
  NcclOperation(const NcclCommunicator& communicator, NcclBatch batch)
      : communicator_(communicator), batch_(std::move(batch)) {}

  Kind kind() const override {
    return batch_.calls.empty() ? Kind::kTransfer : Kind::kNcclTransfer;
  }

  absl::StatusOr<Step> Advance(cudaStream_t stream) override {
    const bool is_new = !std::exchange(has_begun_, true);
    if (is_new) RETURN_IF_ERROR(IssueCopies(batch_.before, stream));
    if (!batch_.calls.empty()) {
      if (communicator_.handle() == nullptr) {
        return absl::FailedPreconditionError("its communicator is not connected");
      }
      if (is_new) RETURN_IF_ERROR(IssueCalls(batch_.calls, communicator_.handle(), stream));
      ASSIGN_OR_RETURN(const bool is_ready, communicator_.IsReady());
      if (!is_ready) return Step::kPolling;
    }
    has_begun_ = false;
    RETURN_IF_ERROR(IssueCopies(batch_.after, stream));
    return Step::kIssued;
  }

  // NCCL does not say which of them have come.
  std::string MissingRanks() const override {
    return batch_.calls.empty() ? "" : communicator_.PeersOf(batch_.calls);
  }

 private:
  const NcclCommunicator& communicator_;
  const NcclBatch batch_;
  bool has_begun_ = false;
};

// NCCL takes its counts from the host, so the stream runs dry once.
class CountedOperation final : public CudaOperation {
 public:
  CountedOperation(NcclCommunicator& communicator, const CountedAllToAll& exchange)
      : communicator_(communicator), exchange_(exchange) {}

  Kind kind() const override { return Kind::kNcclTransfer; }

  absl::StatusOr<Step> Advance(cudaStream_t stream) override {
    if (!std::exchange(has_begun_, true))
      RETURN_IF_ERROR(communicator_.FetchCounts(exchange_, stream));
    if (!running_) {
      ASSIGN_OR_RETURN(std::optional<NcclBatch> batch, communicator_.LowerCounted(exchange_));
      if (!batch) return Step::kPolling;
      running_.emplace(communicator_, *std::move(batch));
    }
    ASSIGN_OR_RETURN(const Step step, running_->Advance(stream));
    if (step != Step::kIssued) return step;
    running_.reset();
    has_begun_ = false;
    return step;
  }

  std::string MissingRanks() const override { return communicator_.PeersOf({}); }

 private:
  NcclCommunicator& communicator_;
  const CountedAllToAll exchange_;
  std::optional<NcclOperation> running_;
  bool has_begun_ = false;
};

}  // namespace

NcclCommunicator::NcclCommunicator(CommunicatorSpec spec, NcclRanks& ranks)
    : spec_(std::move(spec)), ranks_(ranks) {
  if (spec_.members.size() > 1) ranks_.communicators_[spec_.id] = this;
}

// Destroying a communicator would wait without a limit for its transfers, so they are flushed
// first. Like an abort, it still waits for the ranks of this machine that use its proxy.
NcclCommunicator::~NcclCommunicator() {
  if (handle_ != nullptr) {
    ranks_.context_.resources().MakeCurrent().IgnoreError();
    const bool is_finalized = Check(ncclCommFinalize(handle_), "ncclCommFinalize").ok() &&
                              PollFor(kFlushTime, [this] { return IsReady().value_or(true); }) &&
                              IsReady().ok();
    if (is_finalized) {
      ncclCommDestroy(Release());
    } else {
      ranks_.Abort();
    }
  }
  ranks_.communicators_.erase(spec_.id);
}

std::unique_ptr<Operation> NcclCommunicator::Prepare(absl::Span<const Collective> batch) {
  absl::StatusOr<NcclBatch> lowered = Lower(batch);
  if (!lowered.ok()) ranks_.context_.FailLoading(lowered.status());
  return std::make_unique<NcclOperation>(*this, std::move(lowered).value_or(NcclBatch()));
}

std::unique_ptr<Operation> NcclCommunicator::PrepareCounted(const CountedAllToAll& exchange) {
  if (const absl::Status reserved = ReserveForCounts(); !reserved.ok())
    ranks_.context_.FailLoading(reserved);
  return std::make_unique<CountedOperation>(*this, exchange);
}

// Any rank may come to send to any other, so all their links are connected ahead.
absl::Status NcclCommunicator::ReserveForCounts() {
  if (!counts_.empty()) return absl::OkStatus();
  Resources& resources = ranks_.context_.resources();
  const int64_t ranks = std::ssize(spec_.members);
  ASSIGN_OR_RETURN(counts_came_, resources.CreateEvent());
  ASSIGN_OR_RETURN(std::byte* const pinned,
                   resources.AllocatePinned(2 * ranks * int64_t{sizeof(int64_t)}));
  counts_ = absl::MakeSpan(reinterpret_cast<int64_t*>(pinned), 2 * ranks);
  return Lower({{.kind = kAllToAll, .input = pinned, .output = pinned + ranks, .count = 1}})
      .status();
}

absl::Status NcclCommunicator::FetchCounts(const CountedAllToAll& exchange, cudaStream_t stream) {
  CUDA_TRY(cudaMemcpyAsync, counts_.data(), exchange.counts, counts_.size() * sizeof(int64_t),
           cudaMemcpyDeviceToHost, stream);
  CUDA_TRY(cudaEventRecord, counts_came_, stream);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<NcclBatch>> NcclCommunicator::LowerCounted(
    const CountedAllToAll& exchange) const {
  ASSIGN_OR_RETURN(const bool have_come, IsReached(counts_came_));
  if (!have_come) return std::nullopt;
  ASSIGN_OR_RETURN(const Collective collective, exchange.With(counts_));
  return LowerBatch({collective}, spec_, /*staging=*/nullptr);
}

absl::StatusOr<NcclBatch> NcclCommunicator::Lower(absl::Span<const Collective> batch) {
  Resources& resources = ranks_.context_.resources();
  if (const int64_t bytes = StagingBytes(batch, spec_); bytes > staging_bytes_) {
    ASSIGN_OR_RETURN(staging_, resources.AllocateOnDevice(bytes));
    staging_bytes_ = bytes;
  }
  ASSIGN_OR_RETURN(NcclBatch lowered, LowerBatch(batch, spec_, staging_));
  for (const NcclCall& call : lowered.calls) {
    if (call.kind != kSend && call.kind != kReceive) continue;
    if (!links_.insert({call.kind, call.peer}).second) continue;
    if (warming_bytes_ == nullptr) {
      ASSIGN_OR_RETURN(warming_bytes_, resources.AllocateOnDevice(std::ssize(spec_.members)));
    }
    warming_calls_.push_back(
        {call.kind, warming_bytes_ + spec_.rank, warming_bytes_ + call.peer, 1, call.peer});
  }
  return lowered;
}

absl::Status NcclCommunicator::Connect(const CommunicatorKeys& keys,
                                       const std::atomic<bool>& aborted) {
  absl::Status status = handle_ == nullptr ? Join(keys, aborted) : absl::OkStatus();
  if (status.ok() && !warming_calls_.empty()) status = WarmUp(aborted);
  if (absl::IsAborted(status)) {
    return absl::AbortedError(absl::StrCat("NCCL waits to connect to ", PeersOf({})));
  }
  return At(absl::StrCat("connecting to ", PeersOf({})), status);
}

absl::Status NcclCommunicator::Join(const CommunicatorKeys& keys,
                                    const std::atomic<bool>& aborted) {
  ncclUniqueId id;
  const auto key = keys.find(spec_.id);
  if (key == keys.end() || key->second.size() != sizeof(id)) {
    return InvalidArgument("there is no NCCL id for communicator ", spec_.id);
  }
  std::memcpy(&id, key->second.data(), sizeof(id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  // Each of NCCL's blocks holds a multiprocessor, also while it waits for a peer.
  constexpr int kMostBlocksBesideCompute = 16;
  if (spec_.runs_beside) config.maxCTAs = kMostBlocksBesideCompute;
  CUDA_TRY(ncclCommInitRankConfig, &handle_, static_cast<int>(spec_.members.size()), id, spec_.rank,
           &config);
  return Await(aborted, [this] { return IsReady(); });
}

// NCCL connects two ranks for their first message. A collective connects when it first runs, since
// only its real size tells which of NCCL's algorithms it needs buffers for.
absl::Status NcclCommunicator::WarmUp(const std::atomic<bool>& aborted) {
  RETURN_IF_ERROR(IssueCalls(std::exchange(warming_calls_, {}), handle_, ranks_.warming_stream_));
  RETURN_IF_ERROR(Await(aborted, [this] { return IsReady(); }));
  CUDA_TRY(cudaEventRecord, ranks_.warmed_, ranks_.warming_stream_);
  return Await(aborted, [this]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(IsReady().status());
    return IsReached(ranks_.warmed_);
  });
}

absl::StatusOr<bool> NcclCommunicator::IsReady() const {
  ncclResult_t state = ncclSuccess;
  CUDA_TRY(ncclCommGetAsyncError, handle_, &state);
  RETURN_IF_ERROR(Check(state, "NCCL"));
  return state == ncclSuccess;
}

std::string NcclCommunicator::PeersOf(absl::Span<const NcclCall> calls) const {
  std::vector<std::string> names;
  for (int peer = 0; peer < std::ssize(spec_.members); ++peer) {
    const auto involves = [peer](const NcclCall& call) {
      return call.peer == peer || (call.kind != kSend && call.kind != kReceive);
    };
    if (peer == spec_.rank || (!calls.empty() && std::ranges::none_of(calls, involves))) continue;
    const Member& member = spec_.members[peer];
    names.push_back(absl::StrCat("rank ", peer, " (device ", member.device.value(), " on host ",
                                 member.host, ")"));
  }
  if (names.size() > kMostRanksInMessage) {
    const size_t others = names.size() - (kMostRanksInMessage - 1);
    names.resize(kMostRanksInMessage);
    names.back() = absl::StrCat(others, " more ranks");
  }
  return absl::StrJoin(names, " or ");
}

absl::StatusOr<std::string> CreateNcclKey() {
  ncclUniqueId id;
  CUDA_TRY(ncclGetUniqueId, &id);
  return std::string(id.internal, sizeof(id.internal));
}

std::unique_ptr<Communicator> NcclRanks::Create(CommunicatorSpec spec) {
  return std::make_unique<NcclCommunicator>(std::move(spec), *this);
}

absl::Status NcclRanks::Connect(const CommunicatorKeys& keys, const std::atomic<bool>& aborted) {
  if (!communicators_.empty() && warmed_ == nullptr) {
    ASSIGN_OR_RETURN(warming_stream_, context_.resources().CreateStream(/*urgent=*/true));
    ASSIGN_OR_RETURN(warmed_, context_.resources().CreateEvent());
  }
  for (const auto& [id, communicator] : communicators_) {
    RETURN_IF_ERROR(communicator->Connect(keys, aborted));
    progress_.fetch_add(1, std::memory_order_relaxed);
  }
  return absl::OkStatus();
}

absl::Status NcclRanks::Poll() const {
  for (const auto& [id, communicator] : communicators_) {
    if (communicator->handle() != nullptr) RETURN_IF_ERROR(communicator->IsReady().status());
  }
  return absl::OkStatus();
}

// As one group, since an abort frees memory, which would wait for another one's hung kernel.
void NcclRanks::Abort() {
  std::vector<ncclComm_t> handles;
  for (const auto& [id, communicator] : communicators_) {
    if (communicator->handle() != nullptr) handles.push_back(communicator->Release());
  }
  if (handles.empty()) return;
  ncclGroupStart();
  for (ncclComm_t handle : handles) ncclCommAbort(handle);
  ncclGroupEnd();
}

}  // namespace pipeshard::cuda
