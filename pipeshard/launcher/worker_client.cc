#include "pipeshard/launcher/worker_client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace pipeshard {
namespace {

using Message = WorkerClient::Message;
using Stub = grpc::TemplatedGenericStub<Message, Message>;

struct Call {
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<Message>> reader;
  grpc::Status status;
  std::function<void(absl::Status)> on_end;
  std::shared_ptr<Call> self;  // The completion queue's share.
};

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  constexpr int kPingMilliseconds = 2000;
  constexpr int kAnswerMilliseconds = 5000;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetMaxSendMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise a new job could inherit the broken connection of an old one with the same port.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kAnswerMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Despite its name, this is how long an attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kAnswerMilliseconds);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

void CompleteCalls(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    const std::shared_ptr<Call> call = std::move(static_cast<Call*>(tag)->self);
    // gRPC and Abseil number their codes alike.
    call->on_end(absl::Status(static_cast<absl::StatusCode>(call->status.error_code()),
                              call->status.error_message()));
  }
}

}  // namespace

struct WorkerClient::Channels {
  grpc::CompletionQueue queue;
  std::vector<Stub> stubs;
  std::thread poller;
};

WorkerClient::WorkerClient(std::unique_ptr<WorkerLease> lease)
    : lease_(std::move(lease)),
      endpoints_(lease_->endpoints()),
      channels_(std::make_unique<Channels>()) {
  for (const Endpoint& endpoint : endpoints_) {
    channels_->stubs.emplace_back(OpenChannel(endpoint.address));
  }
  channels_->poller = std::thread(CompleteCalls, std::ref(channels_->queue));
}

WorkerClient::~WorkerClient() {
  channels_->queue.Shutdown();
  channels_->poller.join();
}

WorkerClient::Canceller WorkerClient::Start(int host, const char* method, const Message& request,
                                            Message* response,
                                            std::function<void(absl::Status)> on_end) {
  const auto call = std::make_shared<Call>();
  call->self = call;
  call->on_end = std::move(on_end);
  call->context.AddMetadata("authorization", "Bearer " + endpoints_[host].secrets.token);
  call->reader = channels_->stubs[host].PrepareUnaryCall(
      &call->context, absl::StrCat("/pipeshard.proto.Worker/", method), request, &channels_->queue);
  call->reader->StartCall();
  call->reader->Finish(response, &call->status, call.get());
  return [weak = std::weak_ptr(call)] {
    if (const std::shared_ptr<Call> open = weak.lock()) open->context.TryCancel();
  };
}

}  // namespace pipeshard
