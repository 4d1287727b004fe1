// Sends and receives that have tags, and that never wait behind each other.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/collectives/queue.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard::collectives::internal {

// Those with one tag match in order between two ranks.
struct Letter {
  static constexpr int kAnyPeer = -1;

  bool is_sent = false;
  int peer = 0;
  int64_t tag = 0;
  DType dtype = DType::kUInt8;
  absl::Span<std::byte> bytes;
  std::shared_ptr<Ticket> ticket = {};
};

// A short letter leaves at once, and its receiver keeps it. A long one is offered, and leaves once
// its receive has accepted it. So whatever is in a channel has a place to go.
class Mailbox {
 public:
  explicit Mailbox(Peers peers);

  // An error of these two must be followed by Fail.
  absl::Status Post(Letter letter);
  // Returns whether anything moved.
  absl::StatusOr<bool> Advance();
  // Ends all letters. Only its destruction may follow, which must be under the same lock.
  void Fail(const absl::Status& error);

  bool is_busy() const;
  std::vector<int> Missing() const;
  std::string NameOfWait() const;

 private:
  struct Header {
    enum class Kind : uint8_t { kWhole, kOffer, kAcceptance, kPiece };

    int64_t number = 0;  // Of an offer.
    int64_t tag = 0;
    int64_t bytes = 0;
    Kind kind = Kind::kWhole;
    DType dtype = DType::kUInt8;
    std::array<uint8_t, 6> padding = {};
  };

  struct Outgoing {
    Header header;
    absl::Span<std::byte> payload = {};
    std::shared_ptr<Ticket> ticket = {};  // It finishes with this.
  };

  // An offer or a whole letter that no receive has matched.
  struct Arrival {
    int peer = 0;
    Header header;
    std::vector<std::byte> payload;
  };

  struct Link {
    bool is_busy() const { return !outgoing.empty() || !offered.empty() || !accepted.empty(); }

    std::deque<Outgoing> outgoing;
    std::array<absl::Span<std::byte>, 2> sending;
    bool is_sending = false;
    std::map<int64_t, Letter> offered;
    std::deque<Letter> accepted;  // The first one's bytes are those that are still to come.
    Arrival incoming;
    absl::Span<std::byte> receiving;
    bool has_header = false;
    absl::Status closed;  // Its channel to this rank.
  };

  void Send(Letter letter);
  absl::Status Match(Letter receive, const Arrival& arrival);
  bool Awaits(int peer) const;
  absl::StatusOr<bool> AdvanceOutgoing(int peer);
  absl::StatusOr<bool> AdvanceIncoming(int peer);
  void Expect(int peer, absl::Span<std::byte> bytes);
  static absl::StatusOr<absl::Span<std::byte>> PlaceOfPayload(Link& link);
  absl::Status Deliver(Link& link);

  std::vector<Link> links_;  // By rank. They must outlive the channels.
  std::list<Letter> receives_;
  std::list<Arrival> arrivals_;
  int64_t offers_ = 0;
  Peers peers_;
};

}  // namespace pipeshard::collectives::internal
