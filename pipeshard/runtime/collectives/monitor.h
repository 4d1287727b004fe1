#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard::collectives::internal {

// Tells a communicator's ranks of each other's state, on channels of its own: whom a stalled rank
// waits for, the error that ended it, or that it leaves. A healthy rank sends nothing.
class Monitor {
 public:
  explicit Monitor(Peers peers);

  const Peers& peers() const { return peers_; }

  // Moves notices, and returns the first failure or loss of another rank. `data` is the channels
  // that it watches over, while they are open.
  absl::Status Poll(Peers* data);
  // Call it after each watch interval.
  void Age();
  // Such a rank is lost, unless it says by the next call that it has left.
  void FindEnded(absl::FunctionRef<bool(int host)> has_ended);

  void ReportWaiting(absl::Span<const int> ranks);
  // Nothing is reported after either of these.
  void ReportFailure(const absl::Status& error);
  void ReportLeaving(Peers& data);
  // Whether closing the channels now loses nothing that another rank needs.
  bool MayClose() const;

  // Follows who waits for whom from `awaited` to the ranks that say nothing. Empty if all wait.
  std::vector<int> FindSilent(std::vector<int> awaited) const;

 private:
  struct Notice {
    enum class Kind : int32_t { kWaiting, kFailed, kLeaving, kFarewell };

    Kind kind = Kind::kWaiting;
    int32_t number = 0;      // Of awaited ranks, or an error's code.
    int64_t sent_bytes = 0;  // What a leaving rank has sent to this one.
    std::array<int32_t, 16> awaited = {};
    std::array<char, 688> text = {};
  };

  struct Link {
    int peer = 0;
    Notice incoming;
    Notice outgoing;
    absl::Span<std::byte> incoming_bytes;
    absl::Span<std::byte> outgoing_bytes;
    std::optional<Notice> queued;
    bool sending = false;
    bool deaf = false;       // Its channel from this rank has failed.
    bool lost = false;       // Its channel to this rank has.
    bool has_ended = false;  // Its process has.
    bool done = false;       // It has left, failed or said farewell.
    std::optional<int64_t> farewell_at_bytes;
    std::vector<int> awaited;
    int quiet_intervals = 0;
  };

  void Post(Link& link, const Notice& notice);
  void Send(Link& link);
  void Receive(Link& link);
  void Read(Link& link);

  std::vector<Link> links_;  // By rank, without this one. They must outlive the channels.
  Peers peers_;
  absl::Status failure_;
  bool has_ended_ = false;
};

}  // namespace pipeshard::collectives::internal
