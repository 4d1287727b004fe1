#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

// Between the devices of one process. It is a strict rendezvous: a message is copied once, straight
// to its target, by whichever end polls first after both have started.
class LocalTransport final : public Transport {
 public:
  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int target_host,
                                         Doorbell& doorbell) override;
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, Doorbell& doorbell) override;

 private:
  class Rendezvous;
  class End;

  Rendezvous& Find(ChannelId id);

  std::mutex mutex_;
  std::map<ChannelId, std::shared_ptr<Rendezvous>> channels_;
};

}  // namespace pipeshard
