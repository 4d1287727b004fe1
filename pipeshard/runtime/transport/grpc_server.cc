#include "pipeshard/runtime/transport/grpc_server.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <chrono>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "pipeshard/base/status.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/transport/grpc_support.h"
#include "pipeshard/runtime/transport/network.h"

namespace pipeshard {
namespace {

constexpr int kMaxFrameBytes = 4 << 20;
constexpr int kMinPingMilliseconds = 500;

void Configure(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(-1);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kMinPingMilliseconds);
  // HTTP/2's window for each stream bounds early messages, and a full stream holds up no other. The
  // probe sizes it to the link, from 4 MiB up. Without the probe, gRPC 1.51 keeps the connection's
  // own window at 64 KiB, whatever the streams' is.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kMaxFrameBytes);
}

}  // namespace

class GrpcServer::State : public std::enable_shared_from_this<State> {
 public:
  explicit State(Secrets secrets) : secrets_(std::move(secrets)) {}

  absl::Status Start(const std::string& listen, grpc::Service* service,
                     void (*configure)(grpc::ServerBuilder&)) {
    grpc::ServerBuilder builder;
    Configure(builder);
    if (configure != nullptr) configure(builder);
    builder.AddListeningPort(listen, ServerCredentialsOf(secrets_), &port_);
    if (service != nullptr) builder.RegisterService(service);
    builder.RegisterAsyncGenericService(&streams_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat(
          "cannot listen on ", listen, ": the port is taken, or the address is not this host's"));
    }
    AwaitStream();
    std::packaged_task<void()> serve([this] { Serve(); });
    drained_ = serve.get_future();
    thread_ =
        std::thread([self = shared_from_this(), serve = std::move(serve)]() mutable { serve(); });
    return absl::OkStatus();
  }

  void Stop() {
    server_->Shutdown(std::chrono::system_clock::now());
    {
      const std::lock_guard lock(serving_);
      stopped_ = true;
    }
    queue_->Shutdown();
    // gRPC cannot cancel a write into a full socket, so a frozen peer holds it until TCP gives up.
    // The thread shares this state, and can finish alone.
    if (drained_.wait_for(kDrainTime) == std::future_status::ready) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

  int port() const { return port_; }
  grpc::CompletionQueue& queue() { return *queue_; }
  grpc::HealthCheckServiceInterface* health() { return server_->GetHealthCheckService(); }

  void Expect(ChannelId id, Attempt attempt, StreamHandler handler) {
    const std::lock_guard lock(mutex_);
    expected_[id] = {std::move(attempt), std::move(handler)};
  }

  void Forget(ChannelId id) {
    const std::lock_guard lock(mutex_);
    expected_.erase(id);
  }

 private:
  using Stream = std::shared_ptr<IncomingStream>;

  struct Expectation {
    Attempt attempt;
    StreamHandler handler;
  };

  // A stream that is refused leaves the channel waiting for the right one.
  absl::StatusOr<StreamHandler> Take(ChannelId id, const Attempt& attempt) {
    const std::lock_guard lock(mutex_);
    const auto found = expected_.find(id);
    if (found == expected_.end()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "it expects nothing from device ", id.source_device.value(), " for device ",
          id.target_device.value(), "; it has not loaded this plan, or is another host"));
    }
    RETURN_IF_ERROR(CheckAttempt(attempt, found->second.attempt));
    return std::move(expected_.extract(found).mapped().handler);
  }

  void Serve() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
      const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
      const std::lock_guard lock(serving_);
      if (!stopped_) (*completion)(ok);
    }
  }

  void AwaitStream() {
    const auto stream = std::make_shared<IncomingStream>();
    streams_.RequestCall(&stream->context, &stream->reader, queue_.get(), queue_.get(),
                         Then([this, stream](bool ok) {
                           if (!ok) return;
                           AwaitStream();
                           Admit(stream);
                         }));
  }

  void Admit(const Stream& stream) {
    const absl::StatusOr<Attempt> attempt = AuthenticateCall(stream->context, secrets_);
    if (!attempt.ok()) return Refuse(stream, attempt.status());
    if (stream->context.method() != kDeliver.path()) {
      return Refuse(stream, absl::UnimplementedError("this worker has no such method"));
    }
    stream->reader.Read(&stream->chunk,
                        Then([this, stream, attempt](bool) { Dispatch(stream, *attempt); }));
  }

  void Dispatch(const Stream& stream, const Attempt& attempt) {
    proto::Chunk first;
    if (!stream->chunk.Valid() ||
        !grpc::SerializationTraits<proto::Chunk>::Deserialize(&stream->chunk, &first).ok()) {
      return Refuse(stream, InvalidArgument("a stream must begin by naming its channel"));
    }
    const absl::StatusOr<StreamHandler> handler = Take(
        {first.communicator(), DeviceId(first.source_device()), DeviceId(first.target_device())},
        attempt);
    if (!handler.ok()) return Refuse(stream, handler.status());
    stream->context.AddInitialMetadata(kAcceptedKey, "1");
    stream->reader.SendInitialMetadata(Then([stream](bool) {}));
    (*handler)(stream);
  }

  static void Refuse(const Stream& stream, const absl::Status& reason) {
    stream->reader.Finish(ToGrpc(reason), Then([stream](bool) {}));
  }

  const Secrets secrets_;
  int port_ = 0;
  grpc::AsyncGenericService streams_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
  std::future<void> drained_;

  std::mutex serving_;  // Held during a completion, so that none starts work on a closed queue.
  bool stopped_ = false;

  std::mutex mutex_;
  std::map<ChannelId, Expectation> expected_;
};

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    const std::string& listen, const Secrets& secrets, grpc::Service* service,
    void (*configure)(grpc::ServerBuilder&)) {
  auto state = std::make_shared<State>(secrets);
  RETURN_IF_ERROR(state->Start(listen, service, configure));
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(state)));
}

GrpcServer::~GrpcServer() { state_->Stop(); }

int GrpcServer::port() const { return state_->port(); }
grpc::CompletionQueue& GrpcServer::queue() { return state_->queue(); }
grpc::HealthCheckServiceInterface* GrpcServer::health() { return state_->health(); }

void GrpcServer::Expect(ChannelId id, Attempt attempt, StreamHandler handler) {
  state_->Expect(id, std::move(attempt), std::move(handler));
}

void GrpcServer::Forget(ChannelId id) { state_->Forget(id); }

}  // namespace pipeshard
