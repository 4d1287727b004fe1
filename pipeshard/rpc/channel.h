// How the launcher and the workers call each other. It includes gRPC, so only source files do.
#pragma once

#include <grpcpp/grpcpp.h>

#include <array>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// The arguments that say how many milliseconds a ping may go unanswered. Older releases of gRPC
// know only the first. Newer ones obey the second, which no public header names.
inline constexpr std::array kPingTimeoutArguments = {GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                                                     "grpc.http2.ping_timeout_ms"};

enum class ChannelUse {
  kLauncher,  // A worker that stops answering fails its calls within seven seconds.
  kPeer,      // It carries tensors, behind which a ping may wait long.
};

// A connection of its own to HOST:PORT, made on first use. With the user's TLS, the server's
// certificate must name HOST.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Secrets& secrets,
                                           ChannelUse use);

// With TLS, they admit only clients whose certificate the authority has signed.
std::shared_ptr<grpc::ServerCredentials> ServerCredentialsOf(const Secrets& secrets);

// Adds the caller's token and attempt to a call that has not started.
void StampCall(grpc::ClientContext& context, const Caller& caller);

// The one that a call carries, if any.
absl::string_view TokenOf(const grpc::ServerContext& context);

// Checks that a call has all that `secrets` ask for, and returns its attempt. The time does not
// depend on where two tokens differ.
absl::StatusOr<Attempt> AuthenticateCall(const grpc::ServerContext& context,
                                         const Secrets& secrets);

// The two libraries number their codes alike.
absl::Status FromGrpc(const grpc::Status& status);
grpc::Status ToGrpc(const absl::Status& status);

}  // namespace pipeshard
