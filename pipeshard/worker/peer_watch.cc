#include "pipeshard/worker/peer_watch.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/clock.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/runtime/transport/address.h"
#include "pipeshard/worker/progress_question.h"

namespace pipeshard {
namespace {

constexpr double kAskEverySeconds = 0.5;
constexpr double kQuietStartSeconds = 0.5;
// No less than the launcher needs to notice a frozen worker, which it can name better.
constexpr double kSilenceSeconds = 7;
// Time for which this process was suspended is not held against the others.
constexpr double kLongestLapSeconds = 1;
constexpr int kQuestionsPerCheck = 8;  // Bounds the cost in a large job.

struct WatchedHost {
  int host = 0;
  std::string address;
  std::unique_ptr<proto::Worker::Stub> stub;
  std::unique_ptr<ProgressQuestion> ping;  // The open one.
  double asked_at = -kAskEverySeconds;
  std::optional<double> silent_since;
};

}  // namespace

// Its clock runs only during waits.
class PeerWatch::Questions {
 public:
  Questions(std::vector<WatchedHost> hosts, Caller caller)
      : caller_(std::move(caller)), hosts_(std::move(hosts)) {}

  ~Questions() {
    for (const WatchedHost& host : hosts_) {
      if (host.ping != nullptr) host.ping->context.TryCancel();
    }
    queue_.Shutdown();
    TakeAnswers(gpr_inf_future(GPR_CLOCK_MONOTONIC));
  }

  void BeginWait() {
    lap_began_ = ClockNanoseconds();
    wait_began_ = now_;
  }

  absl::Status Check() {
    const int64_t began = std::exchange(lap_began_, ClockNanoseconds());
    now_ += std::min(static_cast<double>(lap_began_ - began) * 1e-9, kLongestLapSeconds);
    if (hosts_.empty()) return absl::OkStatus();
    TakeAnswers(gpr_time_0(GPR_CLOCK_MONOTONIC));
    if (now_ - wait_began_ < kQuietStartSeconds) return absl::OkStatus();
    for (int count = 0; count < kQuestionsPerCheck; ++count)
      AskIfDue(hosts_[turn_++ % hosts_.size()]);
    for (const WatchedHost& host : hosts_) {
      if (now_ - host.silent_since.value_or(now_) < kSilenceSeconds) continue;
      return absl::UnavailableError(absl::StrCat("it cannot reach host ", host.host, " at ",
                                                 host.address, ", which has been silent for ",
                                                 kSilenceSeconds, " s"));
    }
    return absl::OkStatus();
  }

 private:
  void AskIfDue(WatchedHost& host) {
    if (host.ping != nullptr || now_ - host.asked_at < kAskEverySeconds) return;
    if (host.stub == nullptr) {
      host.stub =
          proto::Worker::NewStub(OpenChannel(host.address, caller_.secrets, ChannelUse::kPeer));
    }
    host.asked_at = now_;
    host.silent_since = host.silent_since.value_or(now_);
    host.ping = std::make_unique<ProgressQuestion>();
    ProgressQuestion& ping = *host.ping;
    StampCall(ping.context, caller_);
    ping.call = host.stub->AsyncGetProgress(&ping.context, {}, &queue_);
    ping.call->Finish(&ping.answer, &ping.status, &host);
  }

  // A refusal is a sign of life too.
  void TakeAnswers(gpr_timespec deadline) {
    void* tag = nullptr;
    bool ok = false;
    while (queue_.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT) {
      WatchedHost& host = *static_cast<WatchedHost*>(tag);
      if (host.ping->status.error_code() != grpc::UNAVAILABLE) host.silent_since.reset();
      host.ping.reset();
    }
  }

  const Caller caller_;
  grpc::CompletionQueue queue_;
  std::vector<WatchedHost> hosts_;
  size_t turn_ = 0;
  int64_t lap_began_ = 0;
  double now_ = 0;
  double wait_began_ = 0;
};

PeerWatch::PeerWatch(absl::Span<const std::string> addresses, int own_host, Caller caller) {
  std::vector<WatchedHost> hosts;
  for (int host = 0; host < std::ssize(addresses); ++host) {
    if (host != own_host && !IsLoopback(HostOf(addresses[host])))
      hosts.push_back({host, addresses[host]});
  }
  questions_ = std::make_unique<Questions>(std::move(hosts), std::move(caller));
}

PeerWatch::~PeerWatch() = default;

void PeerWatch::BeginWait() { questions_->BeginWait(); }

absl::Status PeerWatch::Check() { return questions_->Check(); }

}  // namespace pipeshard
