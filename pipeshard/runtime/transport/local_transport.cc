#include "pipeshard/runtime/transport/local_transport.h"

#include <algorithm>
#include <array>

#include "pipeshard/runtime/transport/spin_lock.h"

namespace pipeshard {
namespace {

constexpr size_t kCacheLineBytes = 64;
// A batch within both limits is buffered, which spares its sender a round trip between cores.
constexpr size_t kBufferedBytes = 1024;
constexpr size_t kBufferedMessages = 4;
constexpr size_t kSlots = 4;
// The unit in which the two ends share a long copy.
constexpr size_t kPieceBytes = size_t{128} << 10;

enum Side : uint8_t { kSender, kReceiver };

Side Opposite(Side side) { return side == kSender ? kReceiver : kSender; }

// A batch that was sent: a copy of it, or the sender's own memory on loan.
struct alignas(kCacheLineBytes) Slot {
  // Returns false if the batch is too large.
  bool Buffer(Batch batch) {
    if (batch.size() > kBufferedMessages) return false;
    size_t used = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].size() > kBufferedBytes - used) return false;
      std::copy(batch[i].begin(), batch[i].end(), bytes.begin() + used);
      copies[i] = {bytes.data() + used, batch[i].size()};
      used += batch[i].size();
    }
    messages = {copies.data(), batch.size()};
    return true;
  }

  Batch messages;  // Those that have not been handed out in full.
  std::array<absl::Span<std::byte>, kBufferedMessages> copies;
  std::array<std::byte, kBufferedBytes> bytes;
};

}  // namespace

class LocalTransport::Channel {
 public:
  void Open(Side side, Doorbell& doorbell) {
    const Lock lock(lock_);
    ends_[side].doorbell = &doorbell;
  }

  void Close(Side side) {
    Lock lock(lock_);
    ends_[side].doorbell = nullptr;
    closed_ = true;
    // A loan is withdrawn, but what is buffered can still be received.
    if (side == kSender && lent_ && written_ != read_) --written_;
    UnlockAndRing(side, lock);
    SpinUntil([&] { return !ends_[Opposite(side)].is_reaching_over; });
  }

  // Returns whether the batch has finished already.
  bool StartSend(Batch batch) {
    Lock lock(lock_);
    lent_ = true;
    if (closed_ || !error_.ok()) return false;
    Slot& slot = slots_[written_++ % kSlots];
    // The last free slot is kept for a loan, so that there always is one.
    const bool buffered = written_ - read_ < kSlots && slot.Buffer(batch);
    if (!buffered) slot.messages = batch;
    lent_ = !buffered;
    if (!receive_.empty()) UnlockAndRing(kSender, lock);
    return buffered;
  }

  void StartReceive(const BatchCursor& batch) {
    const Lock lock(lock_);
    receive_ = batch;
  }

  absl::StatusOr<bool> Poll(Side side) {
    Lock lock(lock_);
    bool concerns_peer = false;
    while (CanMove(side)) {
      concerns_peer |= lent_ || side == kSender;
      MovePiece(side, lock);
    }
    absl::StatusOr<bool> outcome = Outcome(side);
    if (concerns_peer) UnlockAndRing(side, lock);
    return outcome;
  }

 private:
  using Lock = std::unique_lock<SpinLock>;

  struct alignas(kCacheLineBytes) EndState {
    Doorbell* doorbell = nullptr;
    // Set while this end uses the other's memory or doorbell without the lock.
    std::atomic<bool> is_reaching_over = false;
  };

  bool CanMove(Side side) const {
    if (read_ == written_ || receive_.empty() || !error_.ok()) return false;
    return side == kReceiver || (!closed_ && !receive_.accumulates());
  }

  void MovePiece(Side side, Lock& lock) {
    Batch& sent = slots_[read_ % kSlots].messages;
    const size_t size = sent.front().size();
    if (size != receive_.messages.front().size()) {
      error_ = SizeMismatch(size, receive_.messages.front().size());
      return;
    }
    const std::byte* source = sent.front().data() + receive_.offset;
    const bool wants_help = side == kReceiver && receive_.offset == 0 && size > 2 * kPieceBytes &&
                            !receive_.accumulates();
    const Destination piece = receive_.Take(kPieceBytes);
    if (receive_.offset == 0) sent.remove_prefix(1);
    if (sent.empty()) ++read_;
    // A slot's own bytes may be overwritten as soon as the lock is free.
    if (size <= kBufferedBytes) {
      piece.Fill(source);
    } else {
      ++pieces_moving_;
      Doorbell* const helper = wants_help ? ends_[kSender].doorbell : nullptr;
      ReachOver(side, lock, [&] {
        if (helper != nullptr) helper->Ring();
        piece.Fill(source);
      });
      lock.lock();
      --pieces_moving_;
    }
    if (read_ == written_ && pieces_moving_ == 0) lent_ = false;
  }

  absl::StatusOr<bool> Outcome(Side side) const {
    if (side == kSender ? !lent_ : receive_.empty() && pieces_moving_ == 0) return true;
    if (pieces_moving_ > 0) return false;
    if (!error_.ok()) return error_;
    if (closed_) return absl::UnavailableError("the peer has closed the channel");
    return false;
  }

  template <typename Action>
  void ReachOver(Side side, Lock& lock, const Action& action) {
    ends_[side].is_reaching_over.store(true, std::memory_order_relaxed);
    lock.unlock();
    action();
    ends_[side].is_reaching_over.store(false, std::memory_order_release);
  }

  void UnlockAndRing(Side side, Lock& lock) {
    Doorbell* const doorbell = ends_[Opposite(side)].doorbell;
    ReachOver(side, lock, [&] {
      if (doorbell != nullptr) doorbell->Ring();
    });
  }

  SpinLock lock_;
  bool lent_ = false;  // The sender waits. Its batch is in the newest slot.
  bool closed_ = false;
  uint8_t pieces_moving_ = 0;
  uint32_t written_ = 0;  // These two count slots.
  uint32_t read_ = 0;
  BatchCursor receive_;
  absl::Status error_;
  std::array<EndState, 2> ends_;
  std::array<Slot, kSlots> slots_;
};

class LocalTransport::End final : public ChannelEnd {
 public:
  End(Channel& channel, Side side, Doorbell& doorbell) : channel_(channel), side_(side) {
    channel_.Open(side, doorbell);
  }
  ~End() override { channel_.Close(side_); }

  void Start(Batch batch, Accumulations accumulations) override {
    finished_ = batch.empty();
    if (finished_) return;
    if (side_ == kSender) {
      finished_ = channel_.StartSend(batch);
    } else {
      channel_.StartReceive({batch, accumulations});
    }
  }

  absl::StatusOr<bool> Poll() override {
    if (finished_) return true;
    absl::StatusOr<bool> outcome = channel_.Poll(side_);
    finished_ = outcome.value_or(false);
    return outcome;
  }

 private:
  Channel& channel_;
  Side side_;
  bool finished_ = true;
};

std::unique_ptr<ChannelEnd> LocalTransport::OpenSender(ChannelId id, int /*target_host*/,
                                                       Doorbell& doorbell) {
  return std::make_unique<End>(Find(id), kSender, doorbell);
}

std::unique_ptr<ChannelEnd> LocalTransport::OpenReceiver(ChannelId id, int /*source_host*/,
                                                         Doorbell& doorbell) {
  return std::make_unique<End>(Find(id), kReceiver, doorbell);
}

LocalTransport::Channel& LocalTransport::Find(ChannelId id) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Channel>& channel = channels_[id];
  if (channel == nullptr) channel = std::make_shared<Channel>();
  return *channel;
}

}  // namespace pipeshard
