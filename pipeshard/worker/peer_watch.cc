#include "pipeshard/worker/peer_watch.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/clock.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/runtime/transport/address.h"

namespace pipeshard {
namespace {

constexpr double kAskEverySeconds = 0.5;
constexpr double kQuietStartSeconds = 0.5;
constexpr int kPeerAnswerMilliseconds = 1000;
// No less than the launcher needs to notice a frozen worker, which it can name better.
constexpr double kSilenceSeconds = 7;
// Time for which this process was suspended is not held against the others.
constexpr double kLongestLapSeconds = 1;
constexpr int kQuestionsPerCheck = 8;  // Bounds the cost in a large job.

}  // namespace

struct PeerWatch::Peer {
  struct Question {
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<proto::Progress>> call;
    proto::Progress answer;
    grpc::Status status;
  };

  int host = 0;
  std::string address;
  std::unique_ptr<proto::Worker::Stub> stub;
  std::unique_ptr<Question> open;
  double asked_at = -kAskEverySeconds;
  std::optional<double> silent_since;
  bool has_answered = false;  // The latest question.
  proto::Progress progress;   // The latest that is known.
};

struct PeerWatch::Calls {
  grpc::CompletionQueue queue;
  std::deque<Peer> peers;
  int open = 0;
};

PeerWatch::PeerWatch(absl::Span<const std::string> addresses, int own_host, Caller caller)
    : caller_(std::move(caller)), calls_(std::make_unique<Calls>()) {
  for (int host = 0; host < std::ssize(addresses); ++host) {
    if (host == own_host) continue;
    Peer& peer = calls_->peers.emplace_back(Peer{host, addresses[host]});
    if (!IsLoopback(HostOf(peer.address))) remote_.push_back(&peer);
  }
}

PeerWatch::~PeerWatch() {
  for (const Peer& peer : calls_->peers) {
    if (peer.open != nullptr) peer.open->context.TryCancel();
  }
  while (calls_->open > 0) TakeAnswers(kPeerAnswerMilliseconds);
  calls_->queue.Shutdown();
}

void PeerWatch::BeginWait() {
  lap_began_ = ClockNanoseconds();
  wait_began_ = now_;
}

absl::Status PeerWatch::Check() {
  const int64_t began = std::exchange(lap_began_, ClockNanoseconds());
  now_ += std::min(static_cast<double>(lap_began_ - began) * 1e-9, kLongestLapSeconds);
  TakeAnswers(/*wait_milliseconds=*/0);
  if (remote_.empty() || now_ - wait_began_ < kQuietStartSeconds) return absl::OkStatus();
  for (int count = 0; count < kQuestionsPerCheck; ++count) {
    Peer& peer = *remote_[turn_++ % remote_.size()];
    if (now_ - peer.asked_at >= kAskEverySeconds) Ask(peer);
  }
  for (const Peer* peer : remote_) {
    if (now_ - peer->silent_since.value_or(now_) < kSilenceSeconds) continue;
    return absl::UnavailableError(absl::StrCat("it cannot reach host ", peer->host, " at ",
                                               peer->address, ", which has been silent for ",
                                               kSilenceSeconds, " s"));
  }
  return absl::OkStatus();
}

int64_t PeerWatch::AskProgress(int64_t awaited_runs) {
  AskAll();
  int64_t sum = 0;
  for (const Peer& peer : calls_->peers) {
    const proto::Progress& progress = peer.progress;
    if (peer.has_answered && progress.has_runs_begun() && progress.runs_begun() < awaited_runs) {
      ++late_answers_;
    }
    sum += progress.operations();
  }
  return sum + late_answers_;
}

std::vector<int> PeerWatch::FindSilentHosts() {
  AskAll();
  std::vector<int> hosts;
  for (const Peer& peer : calls_->peers) {
    if (!peer.has_answered) hosts.push_back(peer.host);
  }
  return hosts;
}

// A host has one open question at most.
void PeerWatch::Ask(Peer& peer) {
  if (peer.open != nullptr) return;
  if (peer.stub == nullptr) {
    peer.stub =
        proto::Worker::NewStub(OpenChannel(peer.address, caller_.secrets, ChannelUse::kPeer));
  }
  peer.asked_at = now_;
  peer.silent_since = peer.silent_since.value_or(now_);
  peer.has_answered = false;
  peer.open = std::make_unique<Peer::Question>();
  ++calls_->open;
  Peer::Question& question = *peer.open;
  StampCall(question.context, caller_);
  question.call = peer.stub->AsyncGetProgress(&question.context, {}, &calls_->queue);
  question.call->Finish(&question.answer, &question.status, &peer);
}

void PeerWatch::AskAll() {
  TakeAnswers(/*wait_milliseconds=*/0);  // Those to earlier questions are out of date.
  for (Peer& peer : calls_->peers) Ask(peer);
  TakeAnswers(kPeerAnswerMilliseconds);
}

// Returns early once no question is open. A refusal is a sign of life too.
void PeerWatch::TakeAnswers(int wait_milliseconds) {
  const gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                             gpr_time_from_millis(wait_milliseconds, GPR_TIMESPAN));
  void* tag = nullptr;
  bool ok = false;
  while (calls_->open > 0 &&
         calls_->queue.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT) {
    Peer& peer = *static_cast<Peer*>(tag);
    const std::unique_ptr<Peer::Question> question = std::move(peer.open);
    --calls_->open;
    if (question->status.error_code() != grpc::UNAVAILABLE) peer.silent_since.reset();
    peer.has_answered = question->status.ok();
    if (peer.has_answered) peer.progress = question->answer;
  }
}

}  // namespace pipeshard
