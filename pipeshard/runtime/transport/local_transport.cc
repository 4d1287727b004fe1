#include "pipeshard/runtime/transport/local_transport.h"

#include <algorithm>
#include <array>
#include <condition_variable>

namespace pipeshard {
namespace {

enum Side { kSender, kReceiver };

Side Opposite(Side side) { return side == kSender ? kReceiver : kSender; }

}  // namespace

class LocalTransport::Rendezvous {
 public:
  void Open(Side side, Doorbell& doorbell) {
    const std::lock_guard lock(mutex_);
    doorbells_[side] = &doorbell;
  }

  void Close(Side side) {
    std::unique_lock lock(mutex_);
    copy_ended_.wait(lock, [&] { return !copying_; });
    doorbells_[side] = nullptr;
    Fail(absl::UnavailableError("the peer has closed the channel"));
  }

  void Start(Side side, Batch batch) {
    const std::lock_guard lock(mutex_);
    pending_[side] = batch;
    // In an exchange, this lets the peer take one of the two copies.
    if (!pending_[Opposite(side)].empty()) Ring(Opposite(side));
  }

  absl::StatusOr<bool> Poll(Side side) {
    std::unique_lock lock(mutex_);
    while (error_.ok() && !copying_ && !pending_[kSender].empty() && !pending_[kReceiver].empty()) {
      CopyNext(lock);
      if (pending_[Opposite(side)].empty()) Ring(Opposite(side));
    }
    if (pending_[side].empty()) return true;
    if (!error_.ok()) return error_;
    return false;
  }

 private:
  void CopyNext(std::unique_lock<std::mutex>& lock) {
    const absl::Span<std::byte> source = pending_[kSender].front();
    const absl::Span<std::byte> target = pending_[kReceiver].front();
    if (source.size() != target.size()) return Fail(SizeMismatch(source.size(), target.size()));
    copying_ = true;
    lock.unlock();
    std::copy(source.begin(), source.end(), target.begin());
    lock.lock();
    copying_ = false;
    copy_ended_.notify_all();
    for (Batch& batch : pending_) batch.remove_prefix(1);
  }

  void Fail(const absl::Status& error) {
    error_.Update(error);
    Ring(kSender);
    Ring(kReceiver);
  }

  void Ring(Side side) {
    if (doorbells_[side] != nullptr) doorbells_[side]->Ring();
  }

  std::mutex mutex_;
  std::condition_variable copy_ended_;
  std::array<Doorbell*, 2> doorbells_ = {};
  std::array<Batch, 2> pending_;
  bool copying_ = false;
  absl::Status error_;
};

class LocalTransport::End final : public ChannelEnd {
 public:
  End(Rendezvous& rendezvous, Side side, Doorbell& doorbell)
      : rendezvous_(rendezvous), side_(side) {
    rendezvous_.Open(side, doorbell);
  }
  ~End() override { rendezvous_.Close(side_); }

  void Start(Batch batch) override { rendezvous_.Start(side_, batch); }
  absl::StatusOr<bool> Poll() override { return rendezvous_.Poll(side_); }

 private:
  Rendezvous& rendezvous_;
  Side side_;
};

std::unique_ptr<ChannelEnd> LocalTransport::OpenSender(ChannelId id, int /*target_host*/,
                                                       Doorbell& doorbell) {
  return std::make_unique<End>(Find(id), kSender, doorbell);
}

std::unique_ptr<ChannelEnd> LocalTransport::OpenReceiver(ChannelId id, Doorbell& doorbell) {
  return std::make_unique<End>(Find(id), kReceiver, doorbell);
}

LocalTransport::Rendezvous& LocalTransport::Find(ChannelId id) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Rendezvous>& channel = channels_[id];
  if (channel == nullptr) channel = std::make_shared<Rendezvous>();
  return *channel;
}

}  // namespace pipeshard
