#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pipeshard/base/ids.h"
#include "pipeshard/runtime/transport/batch.h"
#include "pipeshard/runtime/transport/doorbell.h"

namespace pipeshard {

// A channel carries untagged messages one way, in order. A full channel never holds up another.
struct ChannelId {
  int communicator = 0;
  DeviceId source_device;
  DeviceId target_device;

  auto operator<=>(const ChannelId&) const = default;
};

// The sending or the receiving end of a channel, for one thread. Neither call waits for the peer.
// Once the end is destroyed, nothing touches its batch or its doorbell, and the other end fails
// instead of waiting. Finished sends can still be received, for as long as the sender's transport
// lives.
class ChannelEnd {
 public:
  virtual ~ChannelEnd() = default;

  // The batch before must have finished. The lists and their memory must live until this one has.
  // The two ends may divide the messages into batches differently. Only a receiver accumulates.
  virtual void Start(Batch batch, Accumulations accumulations) = 0;
  void Start(Batch batch) { Start(batch, {}); }

  // Whether the batch has finished. If not, the doorbell rings when it is worth asking again. A
  // send may finish before its receive starts, or only after. An error is final.
  virtual absl::StatusOr<bool> Poll() = 0;
};

// Thread-safe. It must outlive its ends, and each end is opened once.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int target_host,
                                                 Doorbell& doorbell) = 0;
  virtual std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int source_host,
                                                   Doorbell& doorbell) = 0;
};

}  // namespace pipeshard
