#include "pipeshard/runtime/cpu/peers.h"

#include "absl/strings/str_join.h"
#include "pipeshard/base/check.h"

namespace pipeshard {

Peers::Peers(CommunicatorSpec spec, Transport& local, Transport* network, Doorbell& doorbell)
    : spec_(std::move(spec)),
      local_(local),
      network_(network),
      doorbell_(doorbell),
      traffic_(spec_.members.size()) {}

ChannelEnd& Peers::To(int peer) {
  std::unique_ptr<ChannelEnd>& end = senders_[peer];
  if (end == nullptr) {
    end = TransportTo(peer).OpenSender(Channel(rank(), peer), spec_.members[peer].host, doorbell_);
  }
  return *end;
}

ChannelEnd& Peers::From(int peer) {
  std::unique_ptr<ChannelEnd>& end = receivers_[peer];
  if (end == nullptr) {
    end =
        TransportTo(peer).OpenReceiver(Channel(peer, rank()), spec_.members[peer].host, doorbell_);
  }
  return *end;
}

void Peers::OpenAll() {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    To(peer);
    From(peer);
  }
}

std::string Peers::Names(absl::Span<const int> peers) const {
  return absl::StrJoin(peers, " and ",
                       [&](std::string* out, int peer) { out->append(Name(peer)); });
}

std::string Peers::Name(int peer) const {
  const Member& member = spec_.members[peer];
  if (!member.name.empty()) return absl::StrCat("rank ", peer, " (", member.name, ")");
  return absl::StrCat("rank ", peer, " (device ", member.device.value(), " on host ", member.host,
                      ")");
}

Transport& Peers::TransportTo(int peer) const {
  if (IsLocal(peer)) return local_;
  PIPESHARD_CHECK(network_ != nullptr);
  return *network_;
}

ChannelId Peers::Channel(int source, int target) const {
  return {spec_.id, spec_.members[source].device, spec_.members[target].device};
}

}  // namespace pipeshard
