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
// A few microseconds, in which a rank that is in step with this one has sent.
constexpr int kTriesBeforePosting = 8000;
constexpr int kLongestRest = 256;
// The unit in which the two ends share a long copy.
constexpr size_t kPieceBytes = size_t{128} << 10;

enum Side : uint8_t { kSender, kReceiver };

Side Opposite(Side side) { return side == kSender ? kReceiver : kSender; }

// A batch that was sent. A small one shares its cache line with the number that announces it.
struct alignas(kCacheLineBytes) Slot {
  static bool CanBuffer(Batch batch) {
    size_t total = 0;
    for (size_t i = 0; i < batch.size() && i <= kBufferedMessages; ++i) total += batch[i].size();
    return batch.size() <= kBufferedMessages && total <= kBufferedBytes;
  }

  void Buffer(Batch batch) {
    std::byte* next = bytes.data();
    for (size_t i = 0; i < batch.size(); ++i) {
      next = std::copy(batch[i].begin(), batch[i].end(), next);
      ends[i] = static_cast<uint16_t>(next - bytes.data());
    }
    messages = static_cast<uint8_t>(batch.size());
  }

  absl::Span<const std::byte> Message(size_t i) const {
    const size_t begin = i == 0 ? 0 : ends[i - 1];
    return {bytes.data() + begin, ends[i] - begin};
  }

  std::atomic<uint32_t> number = 0;  // Of the batches so far, with this one.
  uint8_t messages = 0;              // With none, the sender has lent its own memory.
  std::array<uint16_t, kBufferedMessages> ends;
  std::array<std::byte, kBufferedBytes> bytes;
};

}  // namespace

// Buffered batches take no lock. A receive that does not find its messages at once is posted, and
// either end then fills it under the lock.
class LocalTransport::Channel {
 public:
  void Open(Side side, Doorbell& doorbell) {
    const Lock lock(lock_);
    ends_[side].doorbell = &doorbell;
  }

  void Close(Side side) {
    Lock lock(lock_);
    ends_[side].doorbell = nullptr;
    has_ended_ = closed_ = true;
    // A loan is withdrawn, but what is buffered can still be received.
    if (side == kSender) loan_ = {};
    UnlockAndRing(side, lock);
    SpinUntil([&] { return !ends_[Opposite(side)].is_reaching_over; });
  }

  // Both return whether the batch has finished already.
  bool StartSend(Batch batch) {
    const bool buffers = !has_ended_ && Slot::CanBuffer(batch) && HasSpareSlot();
    Lock lock(lock_, std::defer_lock);
    if (!buffers) {
      lock.lock();
      lent_ = true;
      if (has_ended_) return false;
      loan_ = batch;
    }
    Slot& slot = slots_[written_ % kSlots];
    slot.Buffer(buffers ? batch : Batch());
    slot.number = ++written_;
    if (written_ + 1 - known_read_ >= kSlots) __builtin_prefetch(&read_);
    if (!is_posted_) return buffers;
    if (buffers) lock.lock();
    UnlockAndRing(kSender, lock);
    return buffers;
  }

  bool StartReceive(BatchCursor batch, int tries) {
    while (tries > 0 && !has_ended_) {
      if (const Slot* slot = Arrived(); slot == nullptr) {
        --tries;
      } else if (slot->messages == 0 || !TakeBuffered(*slot, batch)) {
        break;
      } else if (batch.empty()) {
        return true;
      }
    }
    const Lock lock(lock_);
    receive_ = batch;
    is_posted_ = true;
    return false;
  }

  absl::StatusOr<bool> Poll(Side side) {
    Lock lock(lock_);
    bool concerns_peer = false;
    while (CanMove(side)) {
      concerns_peer |= lent_ || side == kSender;
      Move(side, lock);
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

  // The last free slot is kept for a loan, so that there always is one.
  bool HasSpareSlot() {
    if (written_ + 1 - known_read_ >= kSlots) known_read_ = read_.load(std::memory_order_acquire);
    return written_ + 1 - known_read_ < kSlots;
  }

  // These three are for the end that fills the receive.
  const Slot* Arrived() const {
    const uint32_t read = read_.load(std::memory_order_relaxed);
    const Slot& slot = slots_[read % kSlots];
    return slot.number == read + 1 ? &slot : nullptr;
  }

  void FreeSlot() {
    next_message_ = 0;
    read_.store(read_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  // Returns false if the sizes differ.
  bool TakeBuffered(const Slot& slot, BatchCursor& receive) {
    const absl::Span<const std::byte> message = slot.Message(next_message_);
    if (message.size() != receive.messages.front().size()) return false;
    receive.Take(message.size()).Fill(message.data());
    if (++next_message_ == slot.messages) FreeSlot();
    return true;
  }

  bool CanMove(Side side) const {
    if (receive_.empty() || !error_.ok()) return false;
    const Slot* const slot = Arrived();
    if (slot == nullptr || (slot->messages == 0 && loan_.empty())) return false;
    return side == kReceiver || (!closed_ && !receive_.accumulates());
  }

  void Move(Side side, Lock& lock) {
    const Slot& slot = *Arrived();
    const bool is_loan = slot.messages == 0;
    const size_t size = is_loan ? loan_.front().size() : slot.Message(next_message_).size();
    if (size != receive_.messages.front().size()) {
      error_ = SizeMismatch(size, receive_.messages.front().size());
      has_ended_ = true;
      return;
    }
    if (is_loan) {
      MovePieceOfLoan(side, lock);
    } else {
      TakeBuffered(slot, receive_);
    }
    if (receive_.empty()) is_posted_ = false;
  }

  void MovePieceOfLoan(Side side, Lock& lock) {
    const size_t size = loan_.front().size();
    const std::byte* source = loan_.front().data() + receive_.offset;
    const bool wants_help = side == kReceiver && receive_.offset == 0 && size > 2 * kPieceBytes &&
                            !receive_.accumulates();
    const Destination piece = receive_.Take(kPieceBytes);
    if (receive_.offset == 0) loan_.remove_prefix(1);
    if (loan_.empty()) FreeSlot();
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
    if (loan_.empty() && pieces_moving_ == 0) lent_ = false;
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

  // The sender's own. These count slots, as `read_` does.
  alignas(kCacheLineBytes) uint32_t written_ = 0;
  uint32_t known_read_ = 0;

  alignas(kCacheLineBytes) std::atomic<uint32_t> read_ = 0;
  uint8_t next_message_ = 0;

  // Both are written under the lock.
  alignas(kCacheLineBytes) std::atomic<bool> is_posted_ = false;
  std::atomic<bool> has_ended_ = false;  // It is closed, or has an error.

  alignas(kCacheLineBytes) SpinLock lock_;
  bool lent_ = false;  // The sender waits.
  bool closed_ = false;
  uint8_t pieces_moving_ = 0;
  Batch loan_;  // Its messages that have not been handed out in full.
  BatchCursor receive_;
  absl::Status error_;
  std::array<EndState, 2> ends_;
  std::array<Slot, kSlots> slots_;
};

class LocalTransport::End final : public ChannelEnd {
 public:
  End(Channel& channel, Side side, Doorbell& doorbell)
      : channel_(channel), side_(side), may_spin_(doorbell.spins()) {
    channel_.Open(side, doorbell);
  }
  ~End() override { channel_.Close(side_); }

  void Start(Batch batch, Accumulations accumulations) override {
    finished_ = batch.empty();
    if (finished_) return;
    finished_ = side_ == kSender ? channel_.StartSend(batch) : StartReceive({batch, accumulations});
  }

  absl::StatusOr<bool> Poll() override {
    if (finished_) return true;
    absl::StatusOr<bool> outcome = channel_.Poll(side_);
    finished_ = outcome.value_or(false);
    return outcome;
  }

 private:
  // Where spinning has not paid, as for a pipeline's early receives, it rests for ever longer.
  bool StartReceive(const BatchCursor& batch) {
    const bool spins = may_spin_ && batch.messages.front().size() <= kBufferedBytes &&
                       (rest_ == 0 || ++rested_ > rest_);
    const bool finished = channel_.StartReceive(batch, spins ? kTriesBeforePosting : 1);
    if (!spins) return finished;
    rest_ = finished ? 0 : std::min(2 * rest_ + 1, kLongestRest);
    rested_ = 0;
    return finished;
  }

  Channel& channel_;
  Side side_;
  bool may_spin_;
  int rest_ = 0;  // In receives.
  int rested_ = 0;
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
