// The transport between processes. Each host creates one, all learn each other's addresses by some
// other way, and each calls Connect.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/rpc/caller.h"
#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

class GrpcServer;

// The longest that each step of a teardown waits for a peer to take what was sent to it.
inline constexpr std::chrono::seconds kDrainTime(1);

class Network : public Transport {
 public:
  // Opaque bytes for the other hosts. Whoever has them can send to this host.
  virtual std::string address() const = 0;

  // Connects the senders that are open; until then their sends wait. Their receivers must be open.
  // `addresses` has one for each host, and is the same in each call; call again after opening more
  // channels.
  virtual absl::Status Connect(absl::Span<const std::string> addresses, double timeout_seconds,
                               absl::FunctionRef<bool()> is_cancelled) = 0;

  // Pieces sent and received, which show that a long message is moving.
  virtual int64_t progress() const = 0;
};

struct NetworkOptions {
  TransportKind kind = TransportKind::kAutomatic;  // Must be the same on every host.
  int host = 0;
  // HOST:PORT, as the other hosts reach this one. With a loopback HOST, nothing listens elsewhere.
  std::string address = "127.0.0.1:0";
  // For gRPC: the server at that address, which must outlive the network. Without one, the network
  // starts its own there, which asks for the caller's secrets; port 0 then picks a free one.
  GrpcServer* server = nullptr;
  Caller caller;  // The same on every host.
};

// With TLS it is always gRPC's, since UCX encrypts nothing.
absl::StatusOr<std::unique_ptr<Network>> CreateNetwork(const NetworkOptions& options);

// For Connect. `has_answered` waits for up to kWatchInterval.
absl::Status AwaitAnswer(double timeout_seconds, absl::FunctionRef<bool()> is_cancelled,
                         absl::FunctionRef<absl::StatusOr<bool>()> has_answered);

}  // namespace pipeshard
