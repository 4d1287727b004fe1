#include "pipeshard/worker/serve.h"

#include <future>

#include "pipeshard/base/clock.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/runtime/transport/grpc_server.h"
#include "pipeshard/worker/job_slot.h"
#include "pipeshard/worker/listen_check.h"

namespace pipeshard {
namespace {

using grpc::ServerContext;

// Each call runs on a thread of gRPC's pool. Deliver is left to the server's network thread.
class Service final : public proto::Worker::WithGenericMethod_Deliver<proto::Worker::Service> {
 public:
  explicit Service(Secrets secrets) : secrets_(std::move(secrets)) {}

  void SetServer(GrpcServer& server) { server_promise_.set_value(&server); }
  void Close() { slot_.Close(); }

  grpc::Status LoadPlan(ServerContext* context, const proto::LoadPlanRequest* request,
                        proto::LoadPlanResponse* response) override {
    return Serve(*context, [&](const Attempt& attempt) {
      return slot_.Load(*request, attempt, *server_.get(), *response);
    });
  }

  grpc::Status Connect(ServerContext* context, const proto::ConnectRequest* request,
                       proto::Done* /*response*/) override {
    return ServeJob(*context, [&](HostJob& job) {
      return job.Connect(*request, [&] { return context->IsCancelled(); });
    });
  }

  grpc::Status RunProgram(ServerContext* context, const proto::RunProgramRequest* request,
                          proto::RunProgramResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context,
                    [&](HostJob& job) { return job.Run(*request, is_cancelled, *response); });
  }

  grpc::Status WriteState(ServerContext* context, const proto::StatePieces* request,
                          proto::Done* /*response*/) override {
    return ServeJob(*context, [&](HostJob& job) { return job.WriteState(*request); });
  }

  grpc::Status ReadState(ServerContext* context, const proto::StatePieces* request,
                         proto::StatePieces* response) override {
    return ServeJob(*context, [&](HostJob& job) { return job.ReadState(*request, *response); });
  }

  grpc::Status SaveTiles(ServerContext* context, const proto::SaveTilesRequest* request,
                         proto::SaveTilesResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context,
                    [&](HostJob& job) { return job.SaveTiles(*request, is_cancelled, *response); });
  }

  grpc::Status RestoreState(ServerContext* context, const proto::RestoreStateRequest* request,
                            proto::RestoreStateResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, [&](HostJob& job) {
      return job.RestoreState(*request, is_cancelled, *response);
    });
  }

  grpc::Status PrepareCollectives(ServerContext* context,
                                  const proto::PrepareCollectivesRequest* request,
                                  proto::Done* /*response*/) override {
    return ServeJob(*context, [&](HostJob& job) { return job.PrepareCollectives(*request); });
  }

  grpc::Status RunCollectives(ServerContext* context, const proto::RunCollectivesRequest* request,
                              proto::RunCollectivesResponse* response) override {
    const auto is_cancelled = [&] { return context->IsCancelled(); };
    return ServeJob(*context, [&](HostJob& job) {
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
    return Serve(*context, [&](const Attempt& attempt) {
      slot_.With(attempt, read).IgnoreError();  // For an attempt without a job it has done nothing.
      if (const auto call = FileCall::Oldest()) response->set_file_call(call->description);
      response->set_clock(ClockNanoseconds());
      return absl::OkStatus();
    });
  }

  grpc::Status GetTrace(ServerContext* context, const proto::Done* /*request*/,
                        proto::StepTrace* response) override {
    return ServeJob(*context, [&](HostJob& job) {
      *response = job.ReadTrace();
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status Serve(const ServerContext& context,
                     absl::FunctionRef<absl::Status(const Attempt&)> call) const {
    const absl::StatusOr<Attempt> attempt = AuthenticateCall(context, secrets_);
    return ToGrpc(attempt.ok() ? call(*attempt) : attempt.status());
  }

  grpc::Status ServeJob(const ServerContext& context,
                        absl::FunctionRef<absl::Status(HostJob&)> call) {
    return Serve(context, [&](const Attempt& attempt) { return slot_.With(attempt, call); });
  }

  const Secrets secrets_;
  // A call can arrive before GrpcServer::Start has returned.
  std::promise<GrpcServer*> server_promise_;
  const std::shared_future<GrpcServer*> server_ = server_promise_.get_future();
  JobSlot slot_;
};

}  // namespace

struct Worker::Parts {
  explicit Parts(const Secrets& secrets) : service(secrets) {}

  Service service;
  std::unique_ptr<GrpcServer> server;
};

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(const WorkerOptions& options) {
  RETURN_IF_ERROR(CheckWorkerOptions(options));
  auto parts = std::make_unique<Parts>(options.secrets);
  ASSIGN_OR_RETURN(parts->server,
                   GrpcServer::Start(options.listen, options.secrets, &parts->service));
  parts->service.SetServer(*parts->server);
  return std::unique_ptr<Worker>(new Worker(std::move(parts)));
}

Worker::Worker(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Worker::~Worker() { parts_->service.Close(); }

int Worker::port() const { return parts_->server->port(); }

}  // namespace pipeshard
