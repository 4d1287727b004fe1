#pragma once

#include <memory>

#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

// Makes each send wait until its receive has started, as with NCCL, so that a program which relies
// on buffering hangs here too. Both ends of a channel must be strict. It opens a channel in the
// other direction for each, with the complement of the communicator's number.
class StrictTransport final : public Transport {
 public:
  explicit StrictTransport(Transport& inner) : inner_(inner) {}

  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int target_host,
                                         Doorbell& doorbell) override;
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int source_host,
                                           Doorbell& doorbell) override;

 private:
  Transport& inner_;
};

}  // namespace pipeshard
