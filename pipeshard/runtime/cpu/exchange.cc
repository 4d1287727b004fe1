#include "pipeshard/runtime/cpu/exchange.h"

#include <set>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"

namespace pipeshard {

// Receives come first, so that in process each rank tends to copy into its own memory.
Exchange::Exchange(Peers& peers, absl::Span<const Message> sends,
                   absl::Span<const Message> receives)
    : peers_(peers) {
  AddLegs(receives, /*sending=*/false);
  AddLegs(sends, /*sending=*/true);
}

void Exchange::AddLegs(absl::Span<const Message> messages, bool sending) {
  std::map<int, std::vector<absl::Span<std::byte>>> by_peer;
  for (const Message& message : messages) {
    if (!message.bytes.empty()) by_peer[message.peer].push_back(message.bytes);
  }
  for (auto& [peer, list] : by_peer) {
    legs_.push_back({peer, sending ? &peers_.To(peer) : &peers_.From(peer), std::move(list)});
  }
}

absl::StatusOr<CpuOperation::Step> Exchange::Advance() {
  if (!std::exchange(started_, true)) {
    for (Leg& leg : legs_) {
      leg.end->Start(leg.messages);
      leg.open = true;
    }
  }
  bool moved = false;
  bool blocked = false;
  for (Leg& leg : legs_) {
    if (!leg.open) continue;
    const absl::StatusOr<bool> finished = leg.end->Poll();
    if (!finished.ok()) return At(peers_.Name(leg.peer), finished.status());
    leg.open = !*finished;
    moved |= *finished;
    blocked |= leg.open;
  }
  if (blocked) return moved ? Step::kMoved : Step::kBlocked;
  started_ = false;
  return Step::kFinished;
}

std::string Exchange::MissingRanks() const {
  std::set<int> missing;
  for (const Leg& leg : legs_) {
    if (leg.open) missing.insert(leg.peer);
  }
  return absl::StrJoin(missing, " and ",
                       [&](std::string* out, int peer) { out->append(peers_.Name(peer)); });
}

}  // namespace pipeshard
