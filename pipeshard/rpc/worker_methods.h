// The methods of proto/worker.proto. Calls and logs name a method only by its description here,
// which ties it to the types of its messages.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"

namespace pipeshard {
namespace proto {

class CheckFolderRequest;
class CheckFolderResponse;
class Chunk;
class ConnectProgramsRequest;
class ConnectRequest;
class Done;
class Hosts;
class LeaseEvent;
class LeaseRequest;
class LoadPlanRequest;
class LoadPlanResponse;
class LoadProgramsRequest;
class PrepareCollectivesRequest;
class Progress;
class ResizeWorkspaceRequest;
class ResizeWorkspaceResponse;
class RestoreStateRequest;
class RestoreStateResponse;
class RunCollectivesRequest;
class RunCollectivesResponse;
class RunProgramRequest;
class RunProgramResponse;
class SaveTilesRequest;
class SaveTilesResponse;
class StatePieces;
class StepTrace;
class Waits;
class WorkerStatus;

}  // namespace proto

template <typename Request, typename Response>
struct Method {
  const char* name;  // For messages and logs.

  // On the wire.
  std::string path() const { return absl::StrCat("/pipeshard.proto.Worker/", name); }
};

inline constexpr Method<proto::Done, proto::WorkerStatus> kDescribe{"Describe"};
inline constexpr Method<proto::LeaseRequest, proto::LeaseEvent> kHoldLease{"HoldLease"};
inline constexpr Method<proto::CheckFolderRequest, proto::CheckFolderResponse> kCheckFolder{
    "CheckFolder"};
inline constexpr Method<proto::Done, proto::Waits> kStopJob{"StopJob"};
inline constexpr Method<proto::LoadPlanRequest, proto::LoadPlanResponse> kLoadPlan{"LoadPlan"};
inline constexpr Method<proto::ConnectRequest, proto::Done> kConnect{"Connect"};
inline constexpr Method<proto::ResizeWorkspaceRequest, proto::ResizeWorkspaceResponse>
    kResizeWorkspace{"ResizeWorkspace"};
inline constexpr Method<proto::LoadProgramsRequest, proto::LoadPlanResponse> kLoadPrograms{
    "LoadPrograms"};
inline constexpr Method<proto::ConnectProgramsRequest, proto::Done> kConnectPrograms{
    "ConnectPrograms"};
inline constexpr Method<proto::ConnectRequest, proto::Hosts> kFindSilentPeers{"FindSilentPeers"};
inline constexpr Method<proto::RunProgramRequest, proto::RunProgramResponse> kRunProgram{
    "RunProgram"};
inline constexpr Method<proto::StatePieces, proto::Done> kWriteState{"WriteState"};
inline constexpr Method<proto::StatePieces, proto::StatePieces> kReadState{"ReadState"};
inline constexpr Method<proto::SaveTilesRequest, proto::SaveTilesResponse> kTakeSnapshot{
    "TakeSnapshot"};
inline constexpr Method<proto::SaveTilesRequest, proto::SaveTilesResponse> kSaveTiles{"SaveTiles"};
inline constexpr Method<proto::RestoreStateRequest, proto::RestoreStateResponse> kRestoreState{
    "RestoreState"};
inline constexpr Method<proto::PrepareCollectivesRequest, proto::Done> kPrepareCollectives{
    "PrepareCollectives"};
inline constexpr Method<proto::RunCollectivesRequest, proto::RunCollectivesResponse>
    kRunCollectives{"RunCollectives"};
inline constexpr Method<proto::Done, proto::Progress> kGetProgress{"GetProgress"};
inline constexpr Method<proto::Done, proto::StepTrace> kGetTrace{"GetTrace"};
inline constexpr Method<proto::Chunk, proto::Done> kDeliver{"Deliver"};

}  // namespace pipeshard
