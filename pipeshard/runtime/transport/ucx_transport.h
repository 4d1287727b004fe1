#pragma once

#include <memory>

#include "pipeshard/runtime/transport/network.h"

namespace pipeshard {

// Between hosts, over shared memory, RDMA or TCP, with one UCX worker for all devices of a host.
//
// Traffic is not encrypted. Each packet carries a random key from its receiver's address, and one
// without it is dropped. Channels that open after Connect work at once, for the hosts that are
// connected. Destroying an end waits briefly for what it is sending; if the peer does not take
// that, all channels to its host fail.
absl::StatusOr<std::unique_ptr<Network>> CreateUcxTransport(const NetworkOptions& options);

}  // namespace pipeshard
