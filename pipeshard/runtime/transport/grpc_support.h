// What the runtime's gRPC code shares. It includes gRPC, so only source files include it.
#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>

#include <functional>
#include <utility>

#include "pipeshard/rpc/channel.h"
#include "pipeshard/rpc/worker_methods.h"

namespace pipeshard {

// The key in a Deliver call's initial metadata that tells the sender to go ahead.
inline constexpr const char* kAcceptedKey = "pipeshard-accepted";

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
