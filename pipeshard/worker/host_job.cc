#include "pipeshard/worker/host_job.h"

#include <malloc.h>

#include <vector>

#include "pipeshard/base/clock.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/executor/plan_communication.h"
#include "pipeshard/runtime/loader/cuda_module.h"
#include "pipeshard/worker/checkpoint_calls.h"
#include "pipeshard/worker/host_limits.h"

namespace pipeshard {
namespace {

// Keeps a response well under protobuf's limit of 2 GiB.
constexpr int64_t kMaxReadBytes = int64_t{1} << 30;

absl::Status RunCancelled() { return absl::CancelledError("the run was cancelled"); }

TileId TileOf(const proto::StatePieces::Piece& piece, int position) {
  return {piece.state(), piece.location(), position, piece.is_of_latest_plan()};
}

absl::StatusOr<std::unique_ptr<Backend>> CreateGpuBackend(int devices, const CudaOptions& options) {
  if (std::ssize(options.gpus) != devices) {
    return InvalidArgument("the host has ", Plural(devices, "device"), ", but was given ",
                           Plural(std::ssize(options.gpus), "GPU"));
  }
  ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
  return module->CreateBackend(options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<HostJob>> HostJob::Load(Plan plan, ExecutorOptions options,
                                                       bool cores_are_shared, std::vector<int> gpus,
                                                       const NetworkOptions& network) {
  RETURN_IF_ERROR(CheckHostLimits(PlanAccess::Message(plan), options.host, FindFreeMemory().bytes));
  std::unique_ptr<HostJob> job(
      new HostJob(PlanAccess::Message(plan).devices_per_host_size(), options, network.caller));
  if (job->hosts_ > 1) {
    ASSIGN_OR_RETURN(job->network_, CreateNetwork(network));
  }
  const CpuOptions cpu = {.network = job->network_.get(), .cores_are_shared = cores_are_shared};
  job->cpus_ = CreateCpuBackend(cpu);
  if (const proto::Plan& message = PlanAccess::Message(plan); GpuHosts(message)[options.host]) {
    ASSIGN_OR_RETURN(job->gpus_, CreateGpuBackend(message.devices_per_host(options.host),
                                                  {std::move(gpus), cpu}));
  }
  job->is_spare_ = std::ranges::none_of(
      DevicePlaces(PlanAccess::Message(plan)),
      [&](const DevicePlace& place) { return place.host == options.host && place.mesh.valid(); });
  options.progress_elsewhere = [&self = *job] { return self.ProgressElsewhere(); };
  ASSIGN_OR_RETURN(job->executor_, Executor::Load(std::move(plan), job->backend(), job->error_,
                                                  std::move(options)));
  return job;
}

HostJob::HostJob(int hosts, const ExecutorOptions& options, Caller caller)
    : hosts_(hosts),
      host_(options.host),
      timeout_seconds_(options.timeout_seconds),
      is_traced_(options.traced_spans > 0),
      traces_kernels_(options.traces_kernels),
      caller_(std::move(caller)) {}

std::string HostJob::network_address() const {
  return network_ == nullptr ? "" : network_->address();
}

void HostJob::DescribeLoaded(proto::LoadPlanResponse& response) const {
  for (const auto& [id, key] : backend().keys()) (*response.mutable_communicator_keys())[id] = key;
  for (const std::string& note : executor_->notes()) response.add_notes(note);
}

absl::Status HostJob::CheckAddressCounts(const proto::ConnectRequest& request) const {
  for (const int count : {request.addresses_size(), request.network_addresses_size()}) {
    if (count == hosts_) continue;
    return InvalidArgument("the plan has ", Plural(hosts_, "host"), ", but there are ",
                           Plural(count, "address", "es"));
  }
  return absl::OkStatus();
}

absl::Status HostJob::FindSilentPeers(const proto::ConnectRequest& request,
                                      proto::Hosts& response) const {
  RETURN_IF_ERROR(CheckAddressCounts(request));
  const std::vector<std::string> addresses(request.addresses().begin(), request.addresses().end());
  for (const int host : PeerWatch(addresses, host_, caller_).FindSilentHosts()) {
    response.add_hosts(host);
  }
  return absl::OkStatus();
}

absl::Status HostJob::Connect(const proto::ConnectRequest& request, IsCancelled is_cancelled) {
  RETURN_IF_ERROR(CheckAddressCounts(request));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  if (peers_ != nullptr) return absl::FailedPreconditionError("the job is connected already");
  const std::vector<std::string> addresses(request.addresses().begin(), request.addresses().end());
  network_addresses_.assign(request.network_addresses().begin(), request.network_addresses().end());
  peers_ = std::make_unique<PeerWatch>(addresses, host_, caller_);
  return ConnectDevices(request.communicator_keys(), is_cancelled);
}

absl::Status HostJob::ResizeWorkspace(const proto::ResizeWorkspaceRequest& request,
                                      proto::ResizeWorkspaceResponse& response) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  snapshot_.Release();  // Programs have the first claim to memory.
  absl::Status status = executor_->ResizeWorkspace(request.bytes());
  if (!absl::IsResourceExhausted(status)) return status;
  response.set_refusal(std::string(status.message()));
  return absl::OkStatus();
}

absl::Status HostJob::LoadPrograms(const proto::LoadProgramsRequest& request,
                                   proto::LoadPlanResponse& response) {
  std::optional<Plan> plan;
  if (!request.plan().empty()) {
    ASSIGN_OR_RETURN(plan, PlanAccess::Parse(request.plan()));
    RETURN_IF_ERROR(CheckHostLimits(PlanAccess::Message(*plan), host_, FindFreeMemory().bytes));
  }
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  RETURN_IF_ERROR(executor_->LoadPrograms(request.number(), plan, request.dropped()));
  DescribeLoaded(response);
  return absl::OkStatus();
}

absl::Status HostJob::ConnectPrograms(const proto::ConnectProgramsRequest& request,
                                      IsCancelled is_cancelled) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  if (peers_ == nullptr) return absl::FailedPreconditionError("the job is not connected");
  return ConnectDevices(request.communicator_keys(), is_cancelled);
}

absl::Status HostJob::ConnectDevices(const google::protobuf::Map<int, std::string>& keys,
                                     IsCancelled is_cancelled) {
  const std::function<absl::Status()> detect = BeginWait(is_cancelled);
  RETURN_IF_ERROR(ConnectNetwork(detect));
  return executor_->Connect({keys.begin(), keys.end()}, detect);
}

absl::Status HostJob::ConnectNetwork(Detector detect) {
  if (network_ == nullptr) return absl::OkStatus();
  const absl::Status status = network_->Connect(network_addresses_, timeout_seconds_,
                                                [&] { return !error_.Conclude(detect()).ok(); });
  return error_.Conclude(At(absl::StrCat("host ", host_), status));
}

absl::Status HostJob::Run(const proto::RunProgramRequest& request, IsCancelled is_cancelled,
                          proto::RunProgramResponse& response) {
  std::vector<DeviceFeeds> feeds;
  feeds.reserve(request.feeds_size());
  for (const auto& given : request.feeds())
    feeds.push_back({DeviceId(given.device()), AsBytes(given.data())});
  if (IsBehindARun(request.sequence()))
    RETURN_IF_ERROR(error_.Conclude(executor_->SendAhead(absl::MakeSpan(feeds))));
  RETURN_IF_ERROR(WaitForTurn(request.sequence(), is_cancelled));
  awaited_runs_ = request.awaits_late_calls() ? request.sequence() + 1 : 0;
  const auto fetches =
      executor_->Run(request.program(), feeds, BeginWait(is_cancelled), request.number());
  for (const Fetched& fetched : fetches.value_or(absl::Span<const Fetched>())) {
    (*response.mutable_fetches())[std::string(fetched.name)] = fetched.value;
  }
  absl::Status status = fetches.ok() ? ReadYields(request, response) : fetches.status();
  if (status.ok()) {
    for (const auto& [device, seconds] : executor_->ComputeSeconds()) {
      (*response.mutable_compute_seconds())[device.value()] = seconds;
    }
  }
  if (is_traced_ && request.program() == ProgramOfSteps(executor_->plan()).name()) {
    *response.mutable_trace() = ReadTrace();
  }
  {
    const std::lock_guard lock(mutex_);
    running_ = false;
  }
  turn_changed_.notify_all();
  return status;
}

absl::Status HostJob::ReadYields(const proto::RunProgramRequest& request,
                                 proto::RunProgramResponse& response) const {
  int64_t total = 0;
  for (const proto::RunProgramRequest::YieldRead& read : request.reads()) {
    ASSIGN_OR_RETURN(std::string bytes,
                     executor_->ReadYield(DeviceId(read.device()), read.yield()));
    total += std::ssize(bytes);
    if (total > kMaxCallBytes) {
      return InvalidArgument("one call reads at most ", FormatBytes(kMaxCallBytes), " of outputs");
    }
    response.add_yields(std::move(bytes));
  }
  return absl::OkStatus();
}

bool HostJob::IsBehindARun(int64_t sequence) {
  const std::lock_guard lock(mutex_);
  return running_ && sequence == next_sequence_;
}

absl::Status HostJob::WaitForTurn(int64_t sequence, IsCancelled is_cancelled) {
  std::unique_lock lock(mutex_);
  for (StallDetector detector(timeout_seconds_, next_sequence_);;) {
    // A failing run first completes its error, which may name the ranks that it waited for.
    if (!running_) RETURN_IF_ERROR(executor_->error());
    if (sequence < next_sequence_) {
      return InvalidArgument("host ", host_, " is past run ", sequence, "; the next is ",
                             runs_begun());
    }
    if (is_cancelled()) return error_.Conclude(RunCancelled());
    if (!running_ && sequence == next_sequence_) break;
    // The run in progress has a watchdog of its own.
    if (turn_changed_.wait_for(lock, kWatchInterval) == std::cv_status::timeout && !running_ &&
        detector.HasStalled(next_sequence_)) {
      return error_.Conclude(absl::DeadlineExceededError(
          absl::StrCat("host ", host_, ": run ", sequence, " waited ",
                       FormatSeconds(timeout_seconds_), " for the call of run ", runs_begun())));
    }
  }
  running_ = true;
  ++next_sequence_;
  return absl::OkStatus();
}

absl::Status HostJob::WriteState(const proto::StatePieces& request) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  for (const auto& piece : request.pieces()) {
    const int64_t size = std::ssize(piece.data());
    if (piece.bytes() != 0 && piece.bytes() != size) {
      return InvalidArgument("a piece of ", piece.bytes(), " bytes carries ", size);
    }
    if (piece.positions().empty()) return InvalidArgument("a piece of state is for no device");
    for (const int position : piece.positions()) {
      RETURN_IF_ERROR(executor_->CheckStateRange(TileOf(piece, position), piece.offset(), size));
    }
  }
  for (const auto& piece : request.pieces()) {
    for (const int position : piece.positions()) {
      RETURN_IF_ERROR(
          executor_->WriteState(TileOf(piece, position), piece.offset(), AsBytes(piece.data())));
    }
  }
  malloc_trim(
      0);  // Each of gRPC's threads would otherwise keep the memory of the pieces that it read.
  return absl::OkStatus();
}

absl::Status HostJob::WithTiles(bool reads_snapshot,
                                absl::FunctionRef<absl::Status(TileReader)> use) {
  if (reads_snapshot) return use(std::bind_front(&Snapshot::Read, &snapshot_));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  return use(std::bind_front(&Executor::ReadState, executor_.get()));
}

absl::Status HostJob::ReadState(const proto::StatePieces& request, proto::StatePieces& response) {
  return WithTiles(request.reads_snapshot(),
                   [&](TileReader read) { return ReadPieces(request, read, response); });
}

absl::Status HostJob::ReadPieces(const proto::StatePieces& request, TileReader read,
                                 proto::StatePieces& response) const {
  int64_t total = 0;
  for (const auto& piece : request.pieces()) {
    if (piece.positions_size() != 1) return InvalidArgument("a piece is read from one device");
    RETURN_IF_ERROR(executor_->CheckStateRange(TileOf(piece, piece.positions(0)), piece.offset(),
                                               piece.bytes()));
    total += piece.bytes();
    if (total > kMaxReadBytes) {
      return InvalidArgument("one call reads at most ", FormatBytes(kMaxReadBytes), " of state");
    }
  }
  response = request;
  for (auto& piece : *response.mutable_pieces()) {
    std::string& data = *piece.mutable_data();
    data.resize(piece.bytes());
    RETURN_IF_ERROR(read(TileOf(piece, piece.positions(0)), piece.offset(), AsWritableBytes(data)));
  }
  return absl::OkStatus();
}

absl::Status HostJob::TakeSnapshot(const proto::SaveTilesRequest& request, IsCancelled is_cancelled,
                                   proto::SaveTilesResponse& response) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  const auto on_piece = [&] { return CountPiece(is_cancelled); };
  absl::Status status = snapshot_.Take(*executor_, request, on_piece);
  if (!absl::IsResourceExhausted(status)) return status;
  response.set_failure(std::string(status.message()));
  return absl::OkStatus();
}

absl::Status HostJob::SaveTiles(const proto::SaveTilesRequest& request, IsCancelled is_cancelled,
                                proto::SaveTilesResponse& response) {
  const auto on_piece = [&] { return CountPiece(is_cancelled); };
  return WithTiles(request.reads_snapshot(), [&](TileReader read) {
    return SaveHostTiles(*executor_, request, read, on_piece, response);
  });
}

absl::Status HostJob::RestoreState(const proto::RestoreStateRequest& request,
                                   IsCancelled is_cancelled,
                                   proto::RestoreStateResponse& response) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  const auto on_piece = [&] { return CountPiece(is_cancelled); };
  return RestoreHostTiles(*executor_, host_, request, on_piece, response);
}

absl::Status HostJob::CountPiece(IsCancelled is_cancelled) {
  ++checkpoint_pieces_;
  return is_cancelled() ? absl::CancelledError("the call was cancelled") : absl::OkStatus();
}

absl::Status HostJob::PrepareCollectives(const proto::PrepareCollectivesRequest& request) {
  const proto::Plan& plan = executor_->plan();
  const int number = request.communicator();
  if (number < 0 || number >= kMaxJobCommunicators) {
    return InvalidArgument("there is no communicator ", number, " of ", kMaxJobCommunicators);
  }
  ASSIGN_OR_RETURN(const std::vector<GroupRank> ranks, RanksOfStages(plan, request.stages()));
  RETURN_IF_ERROR(CheckBatch(plan, ranks, request.batch()));

  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  if (peers_ == nullptr) return absl::FailedPreconditionError("the job is not connected");
  if (!communicators_.contains(number)) {
    const Watchdog::Options watch = {host_, timeout_seconds_,
                                     [this] { return ProgressElsewhere(); }};
    ASSIGN_OR_RETURN(auto opened, HostCommunicator::Open(CountCommunicators(plan) + number, ranks,
                                                         *cpus_, error_, watch));
    communicators_[number] = std::move(opened);
  }
  HostCommunicator& communicator = *communicators_[number];
  if (!communicator.HasRanks(ranks)) {
    return InvalidArgument("communicator ", number, " spans other stages");
  }
  return communicator.Prepare(request, *executor_);
}

absl::Status HostJob::RunCollectives(const proto::RunCollectivesRequest& request,
                                     IsCancelled is_cancelled,
                                     proto::RunCollectivesResponse& response) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckIdle());
  const auto found = communicators_.find(request.communicator());
  if (found == communicators_.end() || !found->second->is_prepared()) {
    return InvalidArgument("communicator ", request.communicator(), " has no batch prepared");
  }
  HostCommunicator& communicator = *found->second;
  const std::function<absl::Status()> detect = BeginWait(is_cancelled);
  RETURN_IF_ERROR(ConnectNetwork(detect));
  const auto publish_and_detect = [&] {
    collective_progress_ = communicator.progress();
    return detect();
  };
  return communicator.Run(publish_and_detect, response);
}

proto::StepTrace HostJob::ReadTrace() const {
  const TracedStep traced = executor_->ReadTrace();
  const int64_t now = ClockNanoseconds();
  proto::StepTrace trace;
  trace.set_step(traced.step);
  trace.set_has_each_kernel(traces_kernels_);
  for (const TracedSpan& each : traced.spans) {
    proto::StepTrace::Span& span = *trace.add_spans();
    span.set_device(each.device.value());
    span.set_instruction(each.instruction);
    span.set_first_kernel(each.first_kernel);
    span.set_begin(each.begin);
    span.set_end(each.end == 0 ? now : each.end);
    span.set_unfinished(each.end == 0);
  }
  return trace;
}

int64_t HostJob::progress() const {
  return executor_->progress() + network_progress() + collective_progress_ + checkpoint_pieces_;
}

std::function<absl::Status()> HostJob::BeginWait(IsCancelled is_cancelled) {
  if (peers_ != nullptr) peers_->BeginWait();
  return [this, is_cancelled] {
    if (peers_ != nullptr) RETURN_IF_ERROR(peers_->Check());
    return is_cancelled() ? RunCancelled() : absl::OkStatus();
  };
}

int64_t HostJob::ProgressElsewhere() {
  return network_progress() + (peers_ == nullptr ? 0 : peers_->AskProgress(awaited_runs_));
}

proto::Waits HostJob::Stop() {
  Abort(absl::AbortedError("the launcher has stopped the job"));
  proto::Waits waits;
  for (std::string& line : executor_->DescribeUnfinished()) waits.add_waits(std::move(line));
  return waits;
}

absl::Status HostJob::CheckIdle() const {
  if (!running_) return executor_->error();
  return absl::FailedPreconditionError(absl::StrCat("host ", host_, " is running a program"));
}

}  // namespace pipeshard
