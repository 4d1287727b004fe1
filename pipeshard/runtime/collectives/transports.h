#pragma once

#include <memory>

#include "pipeshard/runtime/transport/local_transport.h"
#include "pipeshard/runtime/transport/network.h"

namespace pipeshard::collectives::internal {

// What the links of a rank with a process of its own keep alive.
struct Transports {
  LocalTransport local;
  std::unique_ptr<Network> network;
};

}  // namespace pipeshard::collectives::internal
