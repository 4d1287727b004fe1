// What the runtime's gRPC code shares. It includes gRPC, so only source files include it.
#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace pipeshard {

inline constexpr const char* kDeliverMethod = "/pipeshard.proto.Worker/Deliver";
// The key in a Deliver call's initial metadata that tells the sender to go ahead.
inline constexpr const char* kAcceptedKey = "pipeshard-accepted";
inline constexpr const char* kAuthorizationKey = "authorization";

inline std::string Authorization(const std::string& token) {
  return absl::StrCat("Bearer ", token);
}

inline void AddToken(grpc::ClientContext& context, const std::string& token) {
  if (!token.empty()) context.AddMetadata(kAuthorizationKey, Authorization(token));
}

// The two libraries number their codes alike.
inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  // A status travels in metadata, which a client refuses past 8 KiB once it is escaped.
  constexpr size_t kMaxMessageBytes = 2400;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessageBytes))};
}

// A connection of its own to the worker at HOST:PORT, made on first use.
std::shared_ptr<grpc::Channel> CreateWorkerChannel(const std::string& address);

// What the network thread does when an operation on its queue ends, well or not.
using Completion = std::function<void(bool ok)>;

// The tag for such an operation. The network thread deletes it.
inline void* Then(Completion completion) { return new Completion(std::move(completion)); }

// The server's side of a Deliver call.
struct IncomingStream {
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter reader{&context};
  grpc::ByteBuffer chunk;
};

}  // namespace pipeshard
