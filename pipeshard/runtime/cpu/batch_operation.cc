#include "pipeshard/runtime/cpu/batch_operation.h"

#include <algorithm>
#include <set>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/cpu/kernels/reduction.h"

namespace pipeshard {
namespace {

// Sorts the transfers of one direction into legs, round by round.
class LegWriter {
 public:
  LegWriter(Peers& peers, bool sending, absl::Span<const Signature> signatures, int64_t most_bytes)
      : peers_(peers),
        sending_(sending),
        signatures_(signatures),
        most_bytes_(most_bytes),
        places_(peers.size(), -1),
        greeted_(peers.size()) {}

  // The first signature travels alone, since it says how many follow.
  void Greet(int peer) {
    if (greeted_[peer]) return;
    greeted_[peer] = true;
    LegOf(peer).AddSignatures(signatures_.first(1));
    LegOf(peer).AddSignatures(signatures_.subspan(1));
  }

  void Add(int peer, const std::byte* start, int64_t bytes, const Collective* announced,
           const ReceiveAccumulation& accumulation = {}) {
    if (announced == nullptr && bytes == 0) return;
    if (announced == nullptr || announced->kind == Collective::Kind::kAllToAll) Greet(peer);
    Leg& leg = LegOf(peer);
    if (announced == nullptr) return leg.AddData(start, bytes, accumulation);
    // One signature covers all repeats, so that the transport can pack them.
    const auto [repeats, stride] = announced->repeats;
    leg.AddSignatures({SignatureOfMessage(*announced, bytes * (repeats + 1))});
    if (announced->route != Collective::Route::kHere) return;
    for (int64_t i = 0; i <= repeats; ++i) leg.AddData(start + i * stride, bytes, accumulation);
  }

  void EndRound(std::vector<Leg>& legs) {
    for (Leg& leg : legs_) {
      places_[leg.peer()] = -1;
      legs.push_back(std::move(leg));
    }
    legs_.clear();
  }

 private:
  Leg& LegOf(int peer) {
    if (places_[peer] < 0) {
      places_[peer] = static_cast<int>(legs_.size());
      legs_.emplace_back(peers_, peer, sending_, most_bytes_);
    }
    return legs_[places_[peer]];
  }

  Peers& peers_;
  const bool sending_;
  const absl::Span<const Signature> signatures_;
  const int64_t most_bytes_;
  std::vector<Leg> legs_;
  std::vector<int> places_;  // Of each peer's leg in this round.
  std::vector<bool> greeted_;
};

void Make(const Round::Copy& copy) {
  if (copy.source != copy.target) std::copy_n(copy.source, copy.bytes, copy.target);
  if (copy.divisor == 1) return;
  DivideElements(copy.dtype, copy.target, copy.bytes / SizeOf(copy.dtype), copy.divisor);
}

}  // namespace

BatchOperation::BatchOperation(Peers& peers, std::vector<Round> rounds,
                               absl::Span<const Signature> signatures, int64_t most_message_bytes)
    : peers_(peers) {
  LegWriter sends(peers, /*sending=*/true, signatures, most_message_bytes);
  LegWriter receives(peers, /*sending=*/false, signatures, most_message_bytes);
  if (!signatures.empty() && peers.size() > 1) {
    sends.Greet((peers.rank() + 1) % peers.size());
    receives.Greet((peers.rank() + peers.size() - 1) % peers.size());
  }
  if (rounds.empty()) rounds.emplace_back();
  for (Round& round : rounds) {
    for (const Round::Send& send : round.sends) {
      sends.Add(send.peer, send.source, send.bytes, send.announced);
    }
    for (const Round::Receive& receive : round.receives) {
      receives.Add(receive.peer, receive.target, receive.bytes, receive.announced,
                   {receive.operand, receive.dtype, receive.op, receive.operand_is_first});
    }
    const bool only_copies = round.sends.empty() && round.receives.empty();
    if (stages_.empty() || !only_copies || !stages_.back().copies.empty()) stages_.emplace_back();
    Stage& stage = stages_.back();
    stage.copies = std::move(round.copies);
    sends.EndRound(stage.legs);
    receives.EndRound(stage.legs);
  }
}

absl::StatusOr<CpuOperation::Step> BatchOperation::Advance() {
  Stage& stage = stages_[next_];
  if (!std::exchange(started_, true)) {
    for (Leg& leg : stage.legs) leg.Start();
  }
  bool moved = false;
  bool finished = true;
  // Receives go first. A peer's signature explains more than the failure of a send to it, and in
  // process each rank then tends to copy into its own memory.
  for (auto leg = stage.legs.rbegin(); leg != stage.legs.rend(); ++leg) {
    if (leg->finished()) continue;
    ASSIGN_OR_RETURN(const Step step, leg->Advance());
    moved |= step != Step::kBlocked;
    finished &= step == Step::kFinished;
  }
  if (!finished) return moved ? Step::kMoved : Step::kBlocked;
  for (const Round::Copy& copy : stage.copies) Make(copy);
  started_ = false;
  next_ = (next_ + 1) % stages_.size();
  return next_ == 0 ? Step::kFinished : Step::kMoved;
}

std::vector<int> BatchOperation::Missing() const {
  std::set<int> missing;
  for (const Leg& leg : stages_[next_].legs) {
    if (started_ && !leg.finished()) missing.insert(leg.peer());
  }
  return {missing.begin(), missing.end()};
}

std::string BatchOperation::MissingRanks() const { return peers_.Names(Missing()); }

}  // namespace pipeshard
