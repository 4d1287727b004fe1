// A job's calls to its workers.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {

// A method of the Worker service, with the types of its messages.
template <typename Request, typename Response>
struct Method {
  const char* name;
};

inline constexpr Method<proto::LoadPlanRequest, proto::LoadPlanResponse> kLoadPlan = {"LoadPlan"};
inline constexpr Method<proto::ConnectRequest, proto::Done> kConnect = {"Connect"};
inline constexpr Method<proto::ResizeWorkspaceRequest, proto::ResizeWorkspaceResponse>
    kResizeWorkspace = {"ResizeWorkspace"};
inline constexpr Method<proto::LoadProgramsRequest, proto::LoadPlanResponse> kLoadPrograms = {
    "LoadPrograms"};
inline constexpr Method<proto::ConnectProgramsRequest, proto::Done> kConnectPrograms = {
    "ConnectPrograms"};
inline constexpr Method<proto::RunProgramRequest, proto::RunProgramResponse> kRunProgram = {
    "RunProgram"};
inline constexpr Method<proto::StatePieces, proto::Done> kWriteState = {"WriteState"};
inline constexpr Method<proto::StatePieces, proto::StatePieces> kReadState = {"ReadState"};
inline constexpr Method<proto::SaveTilesRequest, proto::SaveTilesResponse> kSaveTiles = {
    "SaveTiles"};
inline constexpr Method<proto::RestoreStateRequest, proto::RestoreStateResponse> kRestoreState = {
    "RestoreState"};
inline constexpr Method<proto::PrepareCollectivesRequest, proto::Done> kPrepareCollectives = {
    "PrepareCollectives"};
inline constexpr Method<proto::RunCollectivesRequest, proto::RunCollectivesResponse>
    kRunCollectives = {"RunCollectives"};
inline constexpr Method<proto::Done, proto::Progress> kGetProgress = {"GetProgress"};
inline constexpr Method<proto::Done, proto::StepTrace> kGetTrace = {"GetTrace"};

// A channel to each worker of a lease, and one thread that completes their calls. A worker that
// stops answering fails its calls within seven seconds. Thread-safe.
class WorkerClient {
 public:
  using Message = google::protobuf::MessageLite;
  // Ends a call early. It does not wait, and does nothing to a call that has ended.
  using Canceller = std::function<void()>;

  WorkerClient(std::unique_ptr<WorkerLease> lease, Attempt attempt);
  // Every call must have ended.
  ~WorkerClient();

  const WorkerLease& lease() const { return *lease_; }
  int hosts() const { return static_cast<int>(endpoints_.size()); }

  // Copies the request. `on_end` runs exactly once, on the client's thread, and `response` must
  // live until then. `series` is for `pipeshard status`.
  Canceller Start(int host, const char* method, const Message& request, Message* response,
                  std::function<void(absl::Status)> on_end, const std::string& series = "");

 private:
  struct Channels;

  std::unique_ptr<WorkerLease> lease_;
  Attempt attempt_;
  std::vector<Endpoint> endpoints_;
  std::unique_ptr<Channels> channels_;
};

}  // namespace pipeshard
