#include "tests/support/strict_transport.h"

#include <vector>

#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

// For each message, an empty one travels from the receiver to the sender.
class StrictEnd final : public ChannelEnd {
 public:
  StrictEnd(std::unique_ptr<ChannelEnd> data, std::unique_ptr<ChannelEnd> permits)
      : data_(std::move(data)), permits_(std::move(permits)) {}

  void Start(Batch batch, Accumulations accumulations) override {
    empty_messages_.resize(batch.size());
    permits_->Start(empty_messages_);
    data_->Start(batch, accumulations);
  }

  absl::StatusOr<bool> Poll() override {
    ASSIGN_OR_RETURN(const bool moved, data_->Poll());
    ASSIGN_OR_RETURN(const bool permitted, permits_->Poll());
    return moved && permitted;
  }

 private:
  std::vector<absl::Span<std::byte>> empty_messages_;
  std::unique_ptr<ChannelEnd> data_;
  std::unique_ptr<ChannelEnd> permits_;
};

ChannelId Reverse(ChannelId id) { return {~id.communicator, id.target_device, id.source_device}; }

}  // namespace

std::unique_ptr<ChannelEnd> StrictTransport::OpenSender(ChannelId id, int target_host,
                                                        Doorbell& doorbell) {
  return std::make_unique<StrictEnd>(inner_.OpenSender(id, target_host, doorbell),
                                     inner_.OpenReceiver(Reverse(id), target_host, doorbell));
}

std::unique_ptr<ChannelEnd> StrictTransport::OpenReceiver(ChannelId id, int source_host,
                                                          Doorbell& doorbell) {
  return std::make_unique<StrictEnd>(inner_.OpenReceiver(id, source_host, doorbell),
                                     inner_.OpenSender(Reverse(id), source_host, doorbell));
}

}  // namespace pipeshard
