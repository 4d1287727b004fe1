#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

// Between the devices of one process. Tiny batches are buffered. Any other goes straight from the
// sender's memory to the receiver's, inside Poll: the receiver accumulates, and both ends copy.
class LocalTransport final : public Transport {
 public:
  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int target_host,
                                         Doorbell& doorbell) override;
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int source_host,
                                           Doorbell& doorbell) override;

 private:
  class Channel;
  class End;

  Channel& Find(ChannelId id);

  std::mutex mutex_;
  std::map<ChannelId, std::shared_ptr<Channel>> channels_;
};

}  // namespace pipeshard
