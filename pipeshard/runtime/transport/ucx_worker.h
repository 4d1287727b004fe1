// Packets between hosts, as UCX's active messages. This is the only use of UCX's interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/transport/network.h"

namespace pipeshard {

struct PacketHeader {
  enum class Kind : uint32_t {
    kHello,         // Only makes UCX connect.
    kPiece,         // Part of one message, whose whole size is `number`.
    kPacked,        // Whole messages, each after its size in 8 bytes.
    kCredit,        // The receiver has made room for `number` more bytes.
    kSenderClosed,  // Follows the last data.
    kReceiverClosed,
  };

  Kind kind = Kind::kHello;
  ChannelId channel;
  uint64_t number = 0;
  uint64_t key = 0;  // The receiving host's secret. Send fills it in.
};

// For one thread at a time. Packets to a host arrive in order.
class UcxWorker {
 public:
  // Progress calls it, and nothing else does.
  class Listener {
   public:
    virtual ~Listener() = default;
    // Must not use the worker. The payload lives until it returns.
    virtual void OnPacket(const PacketHeader& header, absl::Span<const std::byte> payload) = 0;
    // These may send.
    virtual void OnLoanReturned(ChannelId channel, bool was_sent) = 0;
    virtual void OnHostLost(int host) = 0;
    virtual void AfterPackets() = 0;
  };

  static absl::StatusOr<std::unique_ptr<UcxWorker>> Create(const NetworkOptions& options,
                                                           Listener& listener);
  // Gives what was sent a moment to arrive, and then drops the connections.
  virtual ~UcxWorker() = default;

  virtual std::string address() const = 0;
  // The largest payload that travels without being cut up and put together again.
  virtual size_t packet_bytes() const = 0;

  // Starts to connect, unless it has before.
  virtual void Dial(int host, const std::string& address) = 0;
  // Whether the host has answered. An error is final.
  virtual absl::StatusOr<bool> IsConnected(int host) const = 0;
  // Makes the host count as lost, which returns the loans to it.
  virtual void Disconnect(int host, const absl::Status& reason) = 0;

  // These two need a host that was dialed and is not lost.
  // Takes the contents of `payload`, and leaves an empty vector that may have capacity.
  virtual void Send(int host, const PacketHeader& header, std::vector<std::byte>& payload) = 0;
  // Returns whether `payload` stays in use, until OnLoanReturned.
  virtual bool Lend(int host, const PacketHeader& header, absl::Span<const std::byte> payload) = 0;

  // Returns whether anything happened.
  virtual bool Progress() = 0;
  // After a Progress in which nothing happened: whether `descriptor` will show the next event.
  virtual bool Arm() = 0;
  virtual int descriptor() const = 0;
};

}  // namespace pipeshard
