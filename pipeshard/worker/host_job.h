#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/failure/first_error.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/executor/executor.h"
#include "pipeshard/runtime/transport/grpc_server.h"
#include "pipeshard/runtime/transport/network.h"
#include "pipeshard/worker/host_communicator.h"
#include "pipeshard/worker/peer_watch.h"
#include "pipeshard/worker/snapshot.h"

namespace pipeshard {

// One host's part of a job, from one LoadPlan to the next. Thread-safe: calls take turns at the
// devices, and runs take theirs in the order of their sequence numbers.
class HostJob {
 public:
  using IsCancelled = absl::FunctionRef<bool()>;

  // The network's server must outlive the job. `gpus` is for a host of GPUs, as in CudaOptions.
  static absl::StatusOr<std::unique_ptr<HostJob>> Load(Plan plan, ExecutorOptions options,
                                                       bool cores_are_shared, std::vector<int> gpus,
                                                       const NetworkOptions& network);

  const Attempt& attempt() const { return caller_.attempt; }
  // Empty if the plan has one host.
  std::string network_address() const;
  // Adds the keys and the notes of all that is loaded.
  void DescribeLoaded(proto::LoadPlanResponse& response) const;

  absl::Status Connect(const proto::ConnectRequest& request, IsCancelled is_cancelled);
  absl::Status ResizeWorkspace(const proto::ResizeWorkspaceRequest& request,
                               proto::ResizeWorkspaceResponse& response);
  absl::Status LoadPrograms(const proto::LoadProgramsRequest& request,
                            proto::LoadPlanResponse& response);
  absl::Status ConnectPrograms(const proto::ConnectProgramsRequest& request,
                               IsCancelled is_cancelled);
  absl::Status Run(const proto::RunProgramRequest& request, IsCancelled is_cancelled,
                   proto::RunProgramResponse& response);
  // A request with a bad piece changes nothing.
  absl::Status WriteState(const proto::StatePieces& request);
  absl::Status ReadState(const proto::StatePieces& request, proto::StatePieces& response);
  absl::Status TakeSnapshot(const proto::SaveTilesRequest& request, IsCancelled is_cancelled,
                            proto::SaveTilesResponse& response);
  absl::Status SaveTiles(const proto::SaveTilesRequest& request, IsCancelled is_cancelled,
                         proto::SaveTilesResponse& response);
  absl::Status RestoreState(const proto::RestoreStateRequest& request, IsCancelled is_cancelled,
                            proto::RestoreStateResponse& response);
  // A bad request leaves the job running.
  absl::Status PrepareCollectives(const proto::PrepareCollectivesRequest& request);
  absl::Status RunCollectives(const proto::RunCollectivesRequest& request, IsCancelled is_cancelled,
                              proto::RunCollectivesResponse& response);

  // None of these waits for a run.
  proto::StepTrace ReadTrace() const;
  int64_t progress() const;
  int64_t runs_begun() const { return next_sequence_; }
  // Whether the plan uses none of its devices, so that it is never called to run.
  bool is_spare() const { return is_spare_; }

  // Reports `error`, which ends the calls in progress and all later ones, unless the job has failed
  // already.
  void Abort(const absl::Status& error) { error_.Report(error); }
  // Aborts, and says what the devices were waiting for. It waits for no other call.
  proto::Waits Stop();
  // It also works after a failure.
  absl::Status FindSilentPeers(const proto::ConnectRequest& request, proto::Hosts& response) const;

 private:
  HostJob(int hosts, const ExecutorOptions& options, Caller caller);

  Backend& backend() const { return gpus_ != nullptr ? *gpus_ : *cpus_; }
  absl::Status CheckAddressCounts(const proto::ConnectRequest& request) const;
  absl::Status ConnectNetwork(Detector detect);
  absl::Status ConnectDevices(const google::protobuf::Map<int, std::string>& keys,
                              IsCancelled is_cancelled);
  bool IsBehindARun(int64_t sequence);
  absl::Status WaitForTurn(int64_t sequence, IsCancelled is_cancelled);
  absl::Status CheckIdle() const;
  absl::Status ReadYields(const proto::RunProgramRequest& request,
                          proto::RunProgramResponse& response) const;
  // A snapshot is read at any time, and the devices only in turn and while they are idle.
  absl::Status WithTiles(bool reads_snapshot, absl::FunctionRef<absl::Status(TileReader)> use);
  absl::Status ReadPieces(const proto::StatePieces& request, TileReader read,
                          proto::StatePieces& response) const;
  absl::Status CountPiece(IsCancelled is_cancelled);
  // Begins a wait on other hosts. The result detects one that is out of reach, and a cancellation.
  std::function<absl::Status()> BeginWait(IsCancelled is_cancelled);
  int64_t ProgressElsewhere();
  int64_t network_progress() const { return network_ == nullptr ? 0 : network_->progress(); }

  const int hosts_;
  const int host_;
  const double timeout_seconds_;
  const bool is_traced_;
  const bool traces_kernels_;
  const Caller caller_;
  FirstError error_;                  // Of the executor, the communicators and the calls alike.
  std::unique_ptr<Network> network_;  // Null if the plan has one host.
  std::unique_ptr<Backend> cpus_;     // A job's communicators use it on every host.
  std::unique_ptr<Backend> gpus_;     // Null on a host of CPUs.
  std::unique_ptr<Executor> executor_;
  Snapshot snapshot_;
  bool is_spare_ = false;
  std::atomic<int64_t> collective_progress_ = 0;
  std::atomic<int64_t> checkpoint_pieces_ = 0;

  // Calls other than runs hold it throughout.
  std::mutex mutex_;
  std::condition_variable turn_changed_;
  std::unique_ptr<PeerWatch> peers_;  // Set by Connect.
  std::atomic<int64_t> next_sequence_ = 0;
  std::atomic<int64_t> awaited_runs_ = 0;  // As for PeerWatch::AskProgress.
  bool running_ = false;
  std::vector<std::string> network_addresses_;  // By host; set by Connect.
  std::map<int, std::unique_ptr<HostCommunicator>> communicators_;
};

}  // namespace pipeshard
