#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/runtime/transport/grpc_server.h"
#include "pipeshard/runtime/transport/network.h"

namespace pipeshard {

// Between hosts, with a Deliver stream for each channel and one connection to each peer.
//
// The thread that starts a send copies the first chunk and writes it to the socket itself; the
// network thread writes the rest. A send finishes when its last chunk is copied, so gRPC never
// holds device memory. A receiver reads one chunk ahead, and flow control stops a sender that is a
// few more ahead.
class GrpcTransport final : public Network {
 public:
  static constexpr size_t kDefaultChunkBytes = size_t{1} << 20;

  // A server serves one transport at a time.
  static absl::StatusOr<std::unique_ptr<Network>> Create(const NetworkOptions& options,
                                                         size_t chunk_bytes = kDefaultChunkBytes);

  ~GrpcTransport() override;

  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int target_host,
                                         Doorbell& doorbell) override;
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int source_host,
                                           Doorbell& doorbell) override;

  std::string address() const override { return address_; }
  absl::Status Connect(absl::Span<const std::string> addresses, double timeout_seconds,
                       absl::FunctionRef<bool()> is_cancelled) override;
  int64_t progress() const override { return chunks_.load(std::memory_order_relaxed); }

 private:
  class Pipe;
  class Inbox;
  class Outbox;
  class End;

  GrpcTransport(GrpcServer& server, Caller caller, size_t chunk_bytes)
      : server_(server), caller_(std::move(caller)), chunk_bytes_(chunk_bytes) {}

  std::unique_ptr<GrpcServer> own_server_;
  GrpcServer& server_;
  const Caller caller_;
  std::string address_;
  const size_t chunk_bytes_;
  std::atomic<int64_t> chunks_ = 0;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Outbox>> unconnected_;
  std::vector<std::weak_ptr<Outbox>> dialed_;
};

}  // namespace pipeshard
