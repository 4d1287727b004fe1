#include "pipeshard/launcher/control/worker_client.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/rpc/version.h"

namespace pipeshard {
namespace {

using Message = WorkerClient::Message;
using Stub = grpc::TemplatedGenericStub<Message, Message>;

struct Call {
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<Message>> reader;
  grpc::Status status;
  WorkerClient::OnEnd on_end;
  std::shared_ptr<Call> self;  // The completion queue's share.
};

void CompleteCalls(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    const std::shared_ptr<Call> call = std::move(static_cast<Call*>(tag)->self);
    call->on_end(FromGrpc(call->status));
  }
}

}  // namespace

struct WorkerClient::Channels {
  grpc::CompletionQueue queue;
  std::vector<Stub> stubs;
  std::thread poller;
};

WorkerClient::WorkerClient(std::unique_ptr<WorkerLease> lease, Attempt attempt)
    : lease_(std::move(lease)),
      attempt_(std::move(attempt)),
      endpoints_(lease_->endpoints()),
      channels_(std::make_unique<Channels>()) {
  for (const Endpoint& endpoint : endpoints_) {
    channels_->stubs.emplace_back(
        OpenChannel(endpoint.address, endpoint.secrets, ChannelUse::kLauncher));
  }
  channels_->poller = std::thread(CompleteCalls, std::ref(channels_->queue));
}

WorkerClient::~WorkerClient() {
  channels_->queue.Shutdown();
  channels_->poller.join();
}

WorkerClient::Canceller WorkerClient::StartCall(int host, const std::string& path,
                                                const Message& request, Message& response,
                                                OnEnd on_end, const std::string& series) {
  const auto call = std::make_shared<Call>();
  call->self = call;
  call->on_end = std::move(on_end);
  StampCall(call->context, {endpoints_[host].secrets, attempt_});
  if (!series.empty()) call->context.AddMetadata(kSeriesKey, series);
  call->reader =
      channels_->stubs[host].PrepareUnaryCall(&call->context, path, request, &channels_->queue);
  call->reader->StartCall();
  call->reader->Finish(&response, &call->status, call.get());
  return [weak = std::weak_ptr(call)] {
    if (const std::shared_ptr<Call> open = weak.lock()) open->context.TryCancel();
  };
}

}  // namespace pipeshard
