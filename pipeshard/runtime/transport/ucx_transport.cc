#include "pipeshard/runtime/transport/ucx_transport.h"

#include <condition_variable>
#include <map>
#include <set>

#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/transport/ucx_channel.h"
#include "pipeshard/runtime/transport/ucx_driver.h"

namespace pipeshard {
namespace {

using Kind = PacketHeader::Kind;

class UcxTransport final : public Network, private UcxWorker::Listener {
 public:
  absl::Status Start(const NetworkOptions& options) {
    ASSIGN_OR_RETURN(worker_, UcxWorker::Create(options, *this));
    driver_ = std::make_unique<UcxDriver>(*worker_);
    return driver_->Start();
  }

  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int target_host,
                                         Doorbell& doorbell) override {
    const auto lock = driver_->Lock();
    return std::make_unique<End>(*this, Find(outboxes_, id), target_host, doorbell);
  }

  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int source_host,
                                           Doorbell& doorbell) override {
    const auto lock = driver_->Lock();
    return std::make_unique<End>(*this, Find(inboxes_, id), source_host, doorbell);
  }

  std::string address() const override { return worker_->address(); }
  int64_t progress() const override { return packets_.load(std::memory_order_relaxed); }

  absl::Status Connect(absl::Span<const std::string> addresses, double timeout_seconds,
                       absl::FunctionRef<bool()> is_cancelled) override {
    auto lock = driver_->Lock();
    const std::set<int> hosts = std::exchange(hosts_to_connect_, {});
    for (const int host : hosts) worker_->Dial(host, addresses.at(host));
    for (const int host : hosts) {
      const auto has_answered = [&] {
        moved_.wait_for(lock, kWatchInterval,
                        [&] { return worker_->IsConnected(host).value_or(true); });
        return worker_->IsConnected(host);
      };
      RETURN_IF_ERROR(At(absl::StrCat("cannot connect to host ", host),
                         AwaitAnswer(timeout_seconds, is_cancelled, has_answered)));
      AdvanceChannelsOf(host);
    }
    return absl::OkStatus();
  }

 private:
  class End final : public ChannelEnd {
   public:
    End(UcxTransport& transport, UcxChannel& channel, int peer_host, Doorbell& doorbell)
        : transport_(transport),
          driver_(*transport.driver_),
          channel_(channel),
          doorbell_(doorbell) {
      transport.hosts_to_connect_.insert(peer_host);
      channel.Open(peer_host, doorbell);
      doorbell.Attach(driver_);
    }

    ~End() override {
      doorbell_.Detach(driver_);
      transport_.Close(channel_);
    }

    void Start(Batch batch, Accumulations accumulations) override {
      const auto lock = driver_.Lock();
      channel_.Start({batch, accumulations});
    }

    absl::StatusOr<bool> Poll() override {
      while (channel_.is_busy()) {
        if (!driver_.Drive()) return false;
      }
      if (channel_.outcome().ok()) return true;
      return channel_.outcome();
    }

   private:
    UcxTransport& transport_;
    UcxDriver& driver_;
    UcxChannel& channel_;
    Doorbell& doorbell_;
  };

  template <typename Channel>
  Channel& Find(std::map<ChannelId, Channel>& channels, ChannelId id) {
    return channels.try_emplace(id, *worker_, id).first->second;
  }

  // UCX cannot cancel one send, only all that go to a host.
  void Close(UcxChannel& channel) {
    auto lock = driver_->Lock();
    channel.Close();
    const auto is_free = [&] { return !channel.has_loans(); };
    if (moved_.wait_for(lock, kDrainTime, is_free)) return;
    worker_->Disconnect(channel.peer_host(),
                        absl::UnavailableError("its host has stopped taking data"));
    worker_->Progress();
    lock.unlock();
    lock = driver_->Lock();  // Wakes the background thread.
    moved_.wait_for(lock, kDrainTime, is_free);
  }

  void AdvanceChannelsOf(int host) {
    const auto advance = [&](auto& channels) {
      for (auto& [id, channel] : channels) {
        if (channel.peer_host() == host) channel.Advance();
      }
    };
    advance(inboxes_);
    advance(outboxes_);
  }

  void OnPacket(const PacketHeader& header, absl::Span<const std::byte> payload) override {
    if (header.kind == Kind::kHello) return;
    const bool is_reply = header.kind == Kind::kCredit || header.kind == Kind::kReceiverClosed;
    UcxChannel& channel = is_reply ? static_cast<UcxChannel&>(Find(outboxes_, header.channel))
                                   : Find(inboxes_, header.channel);
    channel.Accept(header, payload);
    if (touched_.empty() || touched_.back() != &channel) touched_.push_back(&channel);
    packets_.fetch_add(1, std::memory_order_relaxed);
  }

  void OnLoanReturned(ChannelId id, bool was_sent) override {
    outboxes_.at(id).ReturnLoan(was_sent);
  }

  void OnHostLost(int host) override { AdvanceChannelsOf(host); }

  void AfterPackets() override {
    for (UcxChannel* channel : touched_) channel->Advance();
    touched_.clear();
    moved_.notify_all();
  }

  // The driver's lock guards these.
  std::map<ChannelId, UcxOutbox> outboxes_;
  std::map<ChannelId, UcxInbox> inboxes_;
  std::set<int> hosts_to_connect_;
  std::vector<UcxChannel*> touched_;
  std::condition_variable moved_;

  std::atomic<int64_t> packets_ = 0;
  std::unique_ptr<UcxWorker> worker_;
  std::unique_ptr<UcxDriver> driver_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> CreateUcxTransport(const NetworkOptions& options) {
  auto transport = std::make_unique<UcxTransport>();
  RETURN_IF_ERROR(transport->Start(options));
  return transport;
}

}  // namespace pipeshard
