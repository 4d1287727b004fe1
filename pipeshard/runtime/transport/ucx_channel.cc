#include "pipeshard/runtime/transport/ucx_channel.h"

#include <cstring>

namespace pipeshard {
namespace {

using Kind = PacketHeader::Kind;

// How far a sender may be ahead of its receiver.
constexpr uint64_t kWindowBytes = uint64_t{4} << 20;
// What a packet counts for beyond its payload, so that tiny ones are bounded too.
constexpr uint64_t kPacketCost = 128;
// Up to this size, copying a message costs less than a packet of its own.
constexpr size_t kPackedBytes = size_t{16} << 10;
constexpr size_t kSizeBytes = sizeof(uint64_t);

absl::Status MalformedPacket() { return absl::DataLossError("the peer sent a malformed packet"); }

}  // namespace

void UcxChannel::Open(int peer_host, Doorbell& doorbell) {
  peer_host_ = peer_host;
  doorbell_ = &doorbell;
}

void UcxChannel::Start(const BatchCursor& batch) {
  batch_ = batch;
  is_busy_.store(true, std::memory_order_relaxed);
  Advance();
}

void UcxChannel::Close() {
  batch_ = {};
  is_busy_ = false;
  doorbell_ = nullptr;
  Advance();
}

void UcxChannel::Advance() {
  if (peer_host_ < 0) return;
  const absl::StatusOr<bool> connected = worker_.IsConnected(peer_host_);
  Pump(connected.value_or(false));
  if (!is_busy()) return;
  if (peer_has_closed_ && !batch_.empty()) {
    error_.Update(absl::UnavailableError("the peer has closed the channel"));
  }
  if (!batch_.empty()) error_.Update(connected.status());
  if (error_.ok() && (!batch_.empty() || has_loans())) return;
  outcome_ = error_;
  batch_ = {};
  is_busy_.store(false, std::memory_order_release);
  doorbell_->Ring();
}

void UcxChannel::ReturnLoan(bool was_sent) {
  --loans_;
  if (!was_sent) error_.Update(worker_.IsConnected(peer_host_).status());
  Advance();
}

void UcxChannel::AnnounceClose(Kind kind) {
  if (!std::exchange(has_announced_close_, true)) worker_.Lend(peer_host_, {kind, id_}, {});
}

void UcxOutbox::Accept(const PacketHeader& header, absl::Span<const std::byte> /*payload*/) {
  if (header.kind == Kind::kCredit) uncredited_ -= header.number;
  if (header.kind == Kind::kReceiverClosed) peer_has_closed_ = true;
}

void UcxOutbox::Pump(bool can_send) {
  if (!can_send) return;
  if (is_closed()) AnnounceClose(Kind::kSenderClosed);
  while (!batch_.empty() && uncredited_ < kWindowBytes && !peer_has_closed_ && error_.ok()) {
    if (batch_.messages.front().size() > kPackedBytes) {
      SendPiece();
    } else {
      SendPacked();
    }
  }
}

void UcxOutbox::SendPiece() {
  const PacketHeader header = {Kind::kPiece, id_, batch_.messages.front().size()};
  const absl::Span<const std::byte> piece = batch_.Take(worker_.packet_bytes()).bytes;
  uncredited_ += piece.size() + kPacketCost;
  if (worker_.Lend(peer_host_, header, piece)) ++loans_;
}

void UcxOutbox::SendPacked() {
  while (!batch_.empty()) {
    const uint64_t size = batch_.messages.front().size();
    if (size > kPackedBytes || packed_.size() + kSizeBytes + size > worker_.packet_bytes()) break;
    const auto* size_bytes = reinterpret_cast<const std::byte*>(&size);
    packed_.insert(packed_.end(), size_bytes, size_bytes + kSizeBytes);
    const absl::Span<std::byte> message = batch_.Take(size).bytes;
    packed_.insert(packed_.end(), message.begin(), message.end());
  }
  uncredited_ += packed_.size() + kPacketCost;
  worker_.Send(peer_host_, {Kind::kPacked, id_}, packed_);
}

void UcxInbox::Accept(const PacketHeader& header, absl::Span<const std::byte> payload) {
  if (header.kind == Kind::kSenderClosed) peer_has_closed_ = true;
  if (payload.empty() || is_closed()) return;
  if (early_.empty()) payload.remove_prefix(Unpack(header, payload));
  if (payload.empty()) {
    credit_due_ += kPacketCost;
    return;
  }
  EarlyPacket& packet = early_.emplace_back(EarlyPacket{header});
  if (!spare_payloads_.empty()) {
    packet.payload = std::move(spare_payloads_.back());
    spare_payloads_.pop_back();
  }
  packet.payload.assign(payload.begin(), payload.end());
}

void UcxInbox::Pump(bool can_send) {
  while (!early_.empty()) {
    EarlyPacket& packet = early_.front();
    packet.used += Unpack(packet.header, absl::MakeSpan(packet.payload).subspan(packet.used));
    if (packet.used < packet.payload.size()) break;
    credit_due_ += kPacketCost;
    spare_payloads_.push_back(std::move(packet.payload));
    early_.pop_front();
  }
  if (is_closed()) {
    early_.clear();
    spare_payloads_.clear();
    if (can_send) AnnounceClose(Kind::kReceiverClosed);
  } else if (can_send && credit_due_ >= kWindowBytes / 4) {
    worker_.Lend(peer_host_, {Kind::kCredit, id_, std::exchange(credit_due_, 0)}, {});
  }
}

size_t UcxInbox::Unpack(const PacketHeader& header, absl::Span<const std::byte> payload) {
  size_t used = 0;
  if (header.kind == Kind::kPiece) used = Deliver(header.number, payload) ? payload.size() : 0;
  while (header.kind == Kind::kPacked && used < payload.size()) {
    const absl::Span<const std::byte> rest = payload.subspan(used);
    uint64_t size = 0;
    if (rest.size() >= kSizeBytes) std::memcpy(&size, rest.data(), kSizeBytes);
    if (rest.size() < kSizeBytes || size > rest.size() - kSizeBytes)
      error_.Update(MalformedPacket());
    if (!error_.ok() || !Deliver(size, rest.subspan(kSizeBytes, size))) break;
    used += kSizeBytes + size;
  }
  credit_due_ += used;
  return used;
}

bool UcxInbox::Deliver(uint64_t message_bytes, absl::Span<const std::byte> bytes) {
  if (batch_.empty() || !error_.ok()) return false;
  const size_t expected = batch_.messages.front().size();
  if (message_bytes != expected) error_ = SizeMismatch(message_bytes, expected);
  if (bytes.size() > expected - batch_.offset) error_.Update(MalformedPacket());
  if (error_.ok()) batch_.Take(bytes.size()).Fill(bytes.data());
  return error_.ok();
}

}  // namespace pipeshard
