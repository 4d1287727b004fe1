#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/rpc/caller.h"
#include "pipeshard/runtime/transport/transport.h"

namespace grpc {
class CompletionQueue;
class HealthCheckServiceInterface;
class ServerBuilder;
class Service;
}  // namespace grpc

namespace pipeshard {

struct IncomingStream;

// A gRPC server that hands Deliver calls to the channels that expect them, and the one network
// thread that moves all of those streams, in and out. Thread-safe.
class GrpcServer {
 public:
  // Runs on the network thread, so it must not wait.
  using StreamHandler = std::function<void(std::shared_ptr<IncomingStream>)>;

  // `service` may be null. It serves the other methods, must leave Deliver generic, and must
  // outlive the server. `configure` may be null too, and adds settings.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      const std::string& listen, const Secrets& secrets, grpc::Service* service,
      void (*configure)(grpc::ServerBuilder&) = nullptr);
  // Cancels open calls. Its transports must be gone.
  ~GrpcServer();

  int port() const;
  grpc::CompletionQueue& queue();
  // Null unless the process has enabled that service.
  grpc::HealthCheckServiceInterface* health();

  // Gives the next stream of `attempt` that names the channel to `handler`. Others are refused.
  void Expect(ChannelId id, Attempt attempt, StreamHandler handler);
  void Forget(ChannelId id);

 private:
  class State;
  explicit GrpcServer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace pipeshard
