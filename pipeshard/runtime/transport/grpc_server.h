#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/runtime/transport/transport.h"

namespace grpc {
class CompletionQueue;
class ServerContext;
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
  // outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const std::string& listen,
                                                           const std::string& token,
                                                           grpc::Service* service);
  // Cancels open calls. Its transports must be gone.
  ~GrpcServer();

  int port() const;
  const std::string& token() const;
  grpc::CompletionQueue& queue();

  // Gives the next stream that names the channel to `handler`. Other streams are refused.
  void Expect(ChannelId id, StreamHandler handler);
  void Forget(ChannelId id);

 private:
  class State;
  explicit GrpcServer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// Whether a call carries the token, in a time that does not depend on where the two differ. An
// empty token admits every call.
absl::Status CheckToken(const grpc::ServerContext& context, const std::string& token);

}  // namespace pipeshard
