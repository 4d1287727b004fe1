// The two ends of a channel over UCX. Long messages travel as pieces, straight from the sender's
// memory, and short ones packed. The receiver keeps what comes early, and grants credit as it uses
// it up. All but `is_busy` and `outcome` needs the driver's lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <vector>

#include "pipeshard/runtime/transport/ucx_worker.h"

namespace pipeshard {

// It lives as long as its transport, since packets can come before it opens and after it closes.
class UcxChannel {
 public:
  UcxChannel(UcxWorker& worker, ChannelId id) : worker_(worker), id_(id) {}
  virtual ~UcxChannel() = default;

  void Open(int peer_host, Doorbell& doorbell);
  void Start(const BatchCursor& batch);
  void Close();

  // Takes in a packet without sending any. Advance must follow.
  virtual void Accept(const PacketHeader& header, absl::Span<const std::byte> payload) = 0;
  // Sends what is due, and ends the batch if it has finished or failed.
  void Advance();
  void ReturnLoan(bool was_sent);

  int peer_host() const { return peer_host_; }  // Negative until it opens.
  bool has_loans() const { return loans_ > 0; }
  bool is_busy() const { return is_busy_.load(std::memory_order_acquire); }
  // Of the latest batch, once it is not busy.
  const absl::Status& outcome() const { return outcome_; }

 protected:
  virtual void Pump(bool can_send) = 0;

  // Only the first call sends.
  void AnnounceClose(PacketHeader::Kind kind);
  bool is_closed() const { return peer_host_ >= 0 && doorbell_ == nullptr; }

  UcxWorker& worker_;
  const ChannelId id_;
  int peer_host_ = -1;
  BatchCursor batch_;
  int loans_ = 0;
  bool peer_has_closed_ = false;
  absl::Status error_;

 private:
  Doorbell* doorbell_ = nullptr;
  bool has_announced_close_ = false;
  std::atomic<bool> is_busy_ = false;
  absl::Status outcome_;
};

class UcxOutbox final : public UcxChannel {
 public:
  using UcxChannel::UcxChannel;

  void Accept(const PacketHeader& header, absl::Span<const std::byte> payload) override;

 private:
  void Pump(bool can_send) override;
  void SendPiece();
  void SendPacked();

  uint64_t uncredited_ = 0;
  std::vector<std::byte> packed_;
};

class UcxInbox final : public UcxChannel {
 public:
  using UcxChannel::UcxChannel;

  void Accept(const PacketHeader& header, absl::Span<const std::byte> payload) override;

 private:
  struct EarlyPacket {
    PacketHeader header;
    std::vector<std::byte> payload;
    size_t used = 0;
  };

  void Pump(bool can_send) override;
  // Moves as much of a payload into the batch as fits, and returns how much that was.
  size_t Unpack(const PacketHeader& header, absl::Span<const std::byte> payload);
  bool Deliver(uint64_t message_bytes, absl::Span<const std::byte> bytes);

  std::deque<EarlyPacket> early_;
  std::vector<std::vector<std::byte>> spare_payloads_;  // Fresh memory costs page faults.
  uint64_t credit_due_ = 0;
};

}  // namespace pipeshard
