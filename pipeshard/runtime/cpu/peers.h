#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

// What has finished travelling between this rank and one peer.
struct Traffic {
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
};

// One rank's channels to the other ranks of a communicator. Each is opened when it is first asked
// for, which must be while operations are prepared.
class Peers {
 public:
  Peers(CommunicatorSpec spec, Transport& local, Transport* network, Doorbell& doorbell);

  const CommunicatorSpec& spec() const { return spec_; }
  int rank() const { return spec_.rank; }
  int size() const { return static_cast<int>(spec_.members.size()); }

  ChannelEnd& To(int peer);
  ChannelEnd& From(int peer);
  // Opens the channels to and from every other rank.
  void OpenAll();

  Traffic& traffic(int peer) { return traffic_[peer]; }
  bool IsLocal(int peer) const { return spec_.members[peer].host == spec_.members[rank()].host; }

  // "rank 1 (device 3 on host 1)".
  std::string Name(int peer) const;
  std::string Names(absl::Span<const int> peers) const;

 private:
  Transport& TransportTo(int peer) const;
  ChannelId Channel(int source, int target) const;

  CommunicatorSpec spec_;
  Transport& local_;
  Transport* network_;
  Doorbell& doorbell_;
  std::vector<Traffic> traffic_;
  std::map<int, std::unique_ptr<ChannelEnd>> senders_;
  std::map<int, std::unique_ptr<ChannelEnd>> receivers_;
};

}  // namespace pipeshard
