#pragma once

#include <map>
#include <memory>
#include <string>

#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

// One rank's channels to the other ranks of a communicator. Each is opened when it is first asked
// for, which must be while operations are prepared.
class Peers {
 public:
  Peers(CommunicatorSpec spec, Transport& local, Transport* network, Doorbell& doorbell);

  int rank() const { return spec_.rank; }
  int size() const { return static_cast<int>(spec_.members.size()); }

  ChannelEnd& To(int peer);
  ChannelEnd& From(int peer);

  // "rank 1 (device 3 on host 1)".
  std::string Name(int peer) const;

 private:
  Transport& TransportTo(int peer) const;
  ChannelId Channel(int source, int target) const;

  CommunicatorSpec spec_;
  Transport& local_;
  Transport* network_;
  Doorbell& doorbell_;
  std::map<int, std::unique_ptr<ChannelEnd>> senders_;
  std::map<int, std::unique_ptr<ChannelEnd>> receivers_;
};

}  // namespace pipeshard
