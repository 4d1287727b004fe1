#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pipeshard/runtime/transport/doorbell.h"

namespace pipeshard {

// A channel carries untagged messages one way, in order. A full channel never holds up another.
struct ChannelId {
  int communicator = 0;
  int source_device = 0;
  int target_device = 0;

  auto operator<=>(const ChannelId&) const = default;
};

// Messages in host memory, in order.
using Batch = absl::Span<const absl::Span<std::byte>>;

// The sending or the receiving end of a channel, for one thread. Neither call waits for the peer.
// Once the end is destroyed, nothing touches its batch or its doorbell, messages that have not been
// received may be lost, and the other end fails instead of waiting.
class ChannelEnd {
 public:
  virtual ~ChannelEnd() = default;

  // The batch before must have finished. The list and its memory must live until this one has. The
  // two ends may divide the messages into batches differently.
  virtual void Start(Batch batch) = 0;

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
  virtual std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, Doorbell& doorbell) = 0;
};

inline absl::Status SizeMismatch(uint64_t sent, uint64_t expected) {
  return absl::FailedPreconditionError(
      absl::StrCat("a message of ", sent, " bytes met a receive of ", expected, " bytes"));
}

}  // namespace pipeshard
