#include "pipeshard/runtime/transport/network.h"

#include "pipeshard/runtime/transport/grpc_transport.h"

namespace pipeshard {

absl::StatusOr<std::unique_ptr<Network>> CreateNetwork(const NetworkOptions& options) {
  return GrpcTransport::Create(options);
}

}  // namespace pipeshard
