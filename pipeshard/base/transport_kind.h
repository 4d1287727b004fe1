#pragma once

#include <cstdint>

namespace pipeshard {

// What carries tensors between processes. The numbers travel to workers.
enum class TransportKind : uint8_t {
  kAutomatic = 0,  // UCX, which picks shared memory, RDMA or TCP for each peer.
  kTcp = 1,        // UCX, over TCP alone.
  kGrpc = 2,       // Streams on the gRPC connections. Slower, but needs no further port.
};

}  // namespace pipeshard
