#include "pipeshard/worker/peer_progress.h"

#include <chrono>

#include "pipeshard/rpc/channel.h"
#include "pipeshard/worker/progress_question.h"

namespace pipeshard {
namespace {

constexpr std::chrono::seconds kAnswerTime(1);

}  // namespace

struct PeerProgress::Peer {
  int host = 0;
  std::string address;
  std::unique_ptr<proto::Worker::Stub> stub;
  int64_t operations = 0;
  bool is_silent = false;
};

PeerProgress::PeerProgress(absl::Span<const std::string> addresses, int own_host, Caller caller)
    : caller_(std::move(caller)) {
  for (int host = 0; host < std::ssize(addresses); ++host) {
    if (host != own_host) peers_.push_back({host, addresses[host]});
  }
}

PeerProgress::~PeerProgress() = default;

int64_t PeerProgress::Ask(int64_t awaited_runs) {
  grpc::CompletionQueue queue;
  std::vector<ProgressQuestion> questions(peers_.size());
  for (size_t i = 0; i < peers_.size(); ++i) {
    Peer& peer = peers_[i];
    ProgressQuestion& question = questions[i];
    if (peer.stub == nullptr) {
      peer.stub =
          proto::Worker::NewStub(OpenChannel(peer.address, caller_.secrets, ChannelUse::kPeer));
    }
    StampCall(question.context, caller_);
    question.context.set_deadline(std::chrono::system_clock::now() + kAnswerTime);
    question.call = peer.stub->AsyncGetProgress(&question.context, {}, &queue);
    question.call->Finish(&question.answer, &question.status, &question);
  }
  queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
  }
  int64_t sum = 0;
  for (size_t i = 0; i < peers_.size(); ++i) {
    peers_[i].is_silent = !questions[i].status.ok();
    if (questions[i].status.ok()) {
      peers_[i].operations = questions[i].answer.operations();
      if (questions[i].answer.has_runs_begun() && questions[i].answer.runs_begun() < awaited_runs)
        ++late_answers_;
    }
    sum += peers_[i].operations;
  }
  return sum + late_answers_;
}

std::vector<int> PeerProgress::SilentHosts() const {
  std::vector<int> hosts;
  for (const Peer& peer : peers_) {
    if (peer.is_silent) hosts.push_back(peer.host);
  }
  return hosts;
}

}  // namespace pipeshard
