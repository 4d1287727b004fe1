#include "pipeshard/worker/serve.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>

#include <future>

#include "pipeshard/base/clock.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/rpc/version.h"
#include "pipeshard/rpc/worker_methods.h"
#include "pipeshard/runtime/transport/grpc_server.h"
#include "pipeshard/worker/describe_host.h"
#include "pipeshard/worker/device_lease.h"
#include "pipeshard/worker/folders.h"
#include "pipeshard/worker/job_slot.h"
#include "pipeshard/worker/listen_check.h"

namespace pipeshard {
namespace {

using grpc::ServerContext;

std::string SeriesOf(const ServerContext& context) {
  const auto found = context.client_metadata().find(kSeriesKey);
  if (found == context.client_metadata().end()) return "";
  return {found->second.begin(), found->second.end()};
}

// A daemon drops a caller that is frozen or cut off, with its lease.
void ConfigureDaemon(grpc::ServerBuilder& builder) {
  constexpr int kPingMilliseconds = 2000;
  constexpr int kAnswerMilliseconds = 7000;
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  for (const char* name : kPingTimeoutArguments) {
    builder.AddChannelArgument(name, kAnswerMilliseconds);
  }
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

// Each call runs on a thread of gRPC's pool. Deliver is left to the server's network thread.
class Service final : public proto::Worker::WithGenericMethod_Deliver<proto::Worker::Service> {
 public:
  explicit Service(const WorkerOptions& options)
      : secrets_(options.secrets),
        folders_(options.folders),
        cpu_devices_(options.cpu_devices),
        lease_(/*is_required=*/!options.is_attached,
               {.end_job = [this](const absl::Status& reason) { slot_.End(reason); },
                .log = options.log}) {}

  void SetServer(GrpcServer& server) { server_promise_.set_value(&server); }
  void Close() { slot_.Close(); }
  DeviceLease& lease() { return lease_; }

  grpc::Status Describe(ServerContext* context, const proto::Done* /*request*/,
                        proto::WorkerStatus* response) override {
    return Admit(*context, kDescribe, [&](const Attempt& attempt) {
      if (context->client_metadata().count(kListGpusKey) > 0) {
        gpus_.Describe(/*may_be_busy=*/lease_.IsHeldByOtherThan(attempt), *response);
      }
      DescribeHost(*response);
      if (cpu_devices_) response->set_cpu_devices(*cpu_devices_);
      lease_.Describe(*response);
      if (response->has_job()) CountRuns(*response->mutable_job());
      return absl::OkStatus();
    });
  }

  grpc::Status HoldLease(ServerContext* context, const proto::LeaseRequest* request,
                         grpc::ServerWriter<proto::LeaseEvent>* writer) override {
    return Admit(*context, kHoldLease, [&](const Attempt& attempt) {
      return lease_.Hold(
          attempt, request->description(), [&] { return context->IsCancelled(); },
          [&](const proto::LeaseEvent& event) { writer->Write(event); });
    });
  }

  grpc::Status LoadPlan(ServerContext* context, const proto::LoadPlanRequest* request,
                        proto::LoadPlanResponse* response) override {
    return Serve(*context, kLoadPlan, [&](const Attempt& attempt) {
      Caller caller = {secrets_, attempt};
      if (!secrets_.token_digest.empty()) caller.secrets.token = std::string(TokenOf(*context));
      return slot_.Load(*request, caller, *server_.get(), *response);
    });
  }

  grpc::Status Connect(ServerContext* context, const proto::ConnectRequest* request,
                       proto::Done* /*response*/) override {
    return ServeJob(*context, kConnect, [&](HostJob& job) {
      return job.Connect(*request, [&] { return context->IsCancelled(); });
    });
  }

  grpc::Status ResizeWorkspace(ServerContext* context, const proto::ResizeWorkspaceRequest* request,
                               proto::ResizeWorkspaceResponse* response) override {
    return ServeJob(*context, kResizeWorkspace,
                    [&](HostJob& job) { return job.ResizeWorkspace(*request, *response); });
  }

  grpc::Status LoadPrograms(ServerContext* context, const proto::LoadProgramsRequest* request,
                            proto::LoadPlanResponse* response) override {
    return ServeJob(*context, kLoadPrograms,
                    [&](HostJob& job) { return job.LoadPrograms(*request, *response); });
  }

  grpc::Status ConnectPrograms(ServerContext* context, const proto::ConnectProgramsRequest* request,
                               proto::Done* /*response*/) override {
    return ServeJob(*context, kConnectPrograms, [&](HostJob& job) {
      return job.ConnectPrograms(*request, [&] { return context->IsCancelled(); });
    });
  }

  grpc::Status RunProgram(ServerContext* context, const proto::RunProgramRequest* request,
                          proto::RunProgramResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, kRunProgram,
                    [&](HostJob& job) { return job.Run(*request, is_cancelled, *response); });
  }

  grpc::Status WriteState(ServerContext* context, const proto::StatePieces* request,
                          proto::Done* /*response*/) override {
    return ServeJob(*context, kWriteState, [&](HostJob& job) { return job.WriteState(*request); });
  }

  grpc::Status ReadState(ServerContext* context, const proto::StatePieces* request,
                         proto::StatePieces* response) override {
    return ServeJob(*context, kReadState,
                    [&](HostJob& job) { return job.ReadState(*request, *response); });
  }

  grpc::Status CheckFolder(ServerContext* context, const proto::CheckFolderRequest* request,
                           proto::CheckFolderResponse* response) override {
    return Serve(*context, kCheckFolder, [&](const Attempt& /*attempt*/) {
      response->set_objection(folders_.ObjectionToSharing(request->folder(), request->marker()));
      return absl::OkStatus();
    });
  }

  grpc::Status TakeSnapshot(ServerContext* context, const proto::SaveTilesRequest* request,
                            proto::SaveTilesResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, kTakeSnapshot, [&](HostJob& job) {
      return job.TakeSnapshot(*request, is_cancelled, *response);
    });
  }

  grpc::Status SaveTiles(ServerContext* context, const proto::SaveTilesRequest* request,
                         proto::SaveTilesResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, kSaveTiles, [&](HostJob& job) {
      response->set_failure(folders_.ObjectionTo(request->path()));
      if (!response->failure().empty()) return absl::OkStatus();
      const FileFence fence = folders_.Fence();
      return job.SaveTiles(*request, is_cancelled, *response);
    });
  }

  grpc::Status RestoreState(ServerContext* context, const proto::RestoreStateRequest* request,
                            proto::RestoreStateResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, kRestoreState, [&](HostJob& job) {
      response->set_damage(folders_.ObjectionToReading(request->checkpoint()));
      if (!response->damage().empty()) return absl::OkStatus();
      const FileFence fence = folders_.Fence();
      return job.RestoreState(*request, is_cancelled, *response);
    });
  }

  grpc::Status PrepareCollectives(ServerContext* context,
                                  const proto::PrepareCollectivesRequest* request,
                                  proto::Done* /*response*/) override {
    return ServeJob(*context, kPrepareCollectives,
                    [&](HostJob& job) { return job.PrepareCollectives(*request); });
  }

  grpc::Status RunCollectives(ServerContext* context, const proto::RunCollectivesRequest* request,
                              proto::RunCollectivesResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, kRunCollectives, [&](HostJob& job) {
      return job.RunCollectives(*request, is_cancelled, *response);
    });
  }

  grpc::Status GetProgress(ServerContext* context, const proto::Done* /*request*/,
                           proto::Progress* response) override {
    const auto read = [&](HostJob& job) {
      response->set_operations(job.progress());
      if (!job.is_spare()) response->set_runs_begun(job.runs_begun());
      return absl::OkStatus();
    };
    return Serve(*context, kGetProgress, [&](const Attempt& attempt) {
      slot_.With(attempt, read).IgnoreError();  // For an attempt without a job it has done nothing.
      if (const auto call = FileCall::Oldest()) response->set_file_call(call->description);
      response->set_clock(ClockNanoseconds());
      return absl::OkStatus();
    });
  }

  grpc::Status StopJob(ServerContext* context, const proto::Done* /*request*/,
                       proto::Waits* response) override {
    return ServeJob(*context, kStopJob, [&](HostJob& job) {
      *response = job.Stop();
      return absl::OkStatus();
    });
  }

  grpc::Status FindSilentPeers(ServerContext* context, const proto::ConnectRequest* request,
                               proto::Hosts* response) override {
    return ServeJob(*context, kFindSilentPeers,
                    [&](HostJob& job) { return job.FindSilentPeers(*request, *response); });
  }

  grpc::Status GetTrace(ServerContext* context, const proto::Done* /*request*/,
                        proto::StepTrace* response) override {
    return ServeJob(*context, kGetTrace, [&](HostJob& job) {
      *response = job.ReadTrace();
      return absl::OkStatus();
    });
  }

 private:
  // For any caller with the credentials.
  template <typename Request, typename Response>
  grpc::Status Admit(const ServerContext& context, Method<Request, Response> method,
                     absl::FunctionRef<absl::Status(const Attempt&)> call) {
    const absl::StatusOr<Attempt> attempt = AuthenticateCall(context, secrets_);
    if (attempt.ok()) return ToGrpc(call(*attempt));
    const std::string peer = context.peer();
    lease_.LogRefusal(absl::StrCat("refused ", method.name, " from ",
                                   peer.substr(0, peer.rfind(':')), ": ",
                                   attempt.status().message()));
    return ToGrpc(attempt.status());
  }

  // For the holder of the lease.
  template <typename Request, typename Response>
  grpc::Status Serve(const ServerContext& context, Method<Request, Response> method,
                     absl::FunctionRef<absl::Status(const Attempt&)> call) {
    return Admit(context, method, [&](const Attempt& attempt) {
      return lease_.Serve({attempt, SeriesOf(context), method.name}, [&] { return call(attempt); });
    });
  }

  template <typename Request, typename Response>
  grpc::Status ServeJob(const ServerContext& context, Method<Request, Response> method,
                        absl::FunctionRef<absl::Status(HostJob&)> call) {
    return Serve(context, method,
                 [&](const Attempt& attempt) { return slot_.With(attempt, call); });
  }

  void CountRuns(proto::WorkerStatus::Job& described) {
    const auto count = [&](HostJob& job) {
      described.set_runs(job.runs_begun());
      return absl::OkStatus();
    };
    slot_.With({described.id(), described.attempt()}, count).IgnoreError();  // Not loaded yet.
  }

  const Secrets secrets_;
  const Folders folders_;
  const std::optional<int> cpu_devices_;
  // A call can arrive before GrpcServer::Start has returned.
  std::promise<GrpcServer*> server_promise_;
  const std::shared_future<GrpcServer*> server_ = server_promise_.get_future();
  JobSlot slot_;
  DeviceLease lease_;
  GpuList gpus_;
};

}  // namespace

struct Worker::Parts {
  explicit Parts(const WorkerOptions& options) : service(options) {}

  Service service;
  std::unique_ptr<GrpcServer> server;
};

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(const WorkerOptions& options) {
  RETURN_IF_ERROR(CheckWorkerOptions(options));
  auto parts = std::make_unique<Parts>(options);
  if (!options.is_attached) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  }
  ASSIGN_OR_RETURN(parts->server,
                   GrpcServer::Start(options.listen, options.secrets, &parts->service,
                                     options.is_attached ? nullptr : ConfigureDaemon));
  parts->service.SetServer(*parts->server);
  if (auto* health = parts->server->health()) {
    health->SetServingStatus(proto::Worker::service_full_name(), true);
  }
  return std::unique_ptr<Worker>(new Worker(std::move(parts)));
}

Worker::Worker(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Worker::~Worker() { parts_->service.Close(); }

int Worker::port() const { return parts_->server->port(); }

void Worker::Drain() {
  if (auto* health = parts_->server->health()) health->Shutdown();
  parts_->service.lease().Drain();
}

bool Worker::is_leased() const { return parts_->service.lease().is_held(); }

}  // namespace pipeshard
