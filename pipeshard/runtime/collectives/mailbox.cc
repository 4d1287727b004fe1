#include "pipeshard/runtime/collectives/mailbox.h"

#include <algorithm>

#include "pipeshard/base/status.h"

namespace pipeshard::collectives::internal {
namespace {

constexpr size_t kShortLetterBytes = size_t{16} << 10;
// A long letter travels in pieces, which show its progress, and let acceptances through.
constexpr size_t kLetterPieceBytes = size_t{4} << 20;

template <typename Struct>
absl::Span<std::byte> BytesOfStruct(Struct& value) {
  return {reinterpret_cast<std::byte*>(&value), sizeof(value)};
}

bool Takes(const Letter& receive, int peer, int64_t tag) {
  return receive.tag == tag && (receive.peer == peer || receive.peer == Letter::kAnyPeer);
}

std::string DescribeElements(int64_t bytes, DType dtype) {
  return absl::StrCat(bytes / SizeOf(dtype), " ", NameOf(dtype));
}

absl::Status MalformedLetter() { return absl::DataLossError("the peer sent a malformed letter"); }

}  // namespace

Mailbox::Mailbox(Peers peers) : links_(peers.size()), peers_(std::move(peers)) {
  for (int peer = 0; peer < peers_.size(); ++peer) {
    peers_.To(peer);
    links_[peer].incoming.peer = peer;
    Expect(peer, BytesOfStruct(links_[peer].incoming.header));
  }
}

absl::Status Mailbox::Post(Letter letter) {
  if (letter.is_sent) {
    Send(std::move(letter));
    return absl::OkStatus();
  }
  const auto arrival = std::ranges::find_if(
      arrivals_, [&](const Arrival& each) { return Takes(letter, each.peer, each.header.tag); });
  if (arrival == arrivals_.end()) {
    receives_.push_back(std::move(letter));
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(Match(std::move(letter), *arrival));
  arrivals_.erase(arrival);
  return absl::OkStatus();
}

void Mailbox::Send(Letter letter) {
  Link& link = links_[letter.peer];
  Header header = {++offers_, letter.tag, std::ssize(letter.bytes), Header::Kind::kWhole,
                   letter.dtype};
  if (letter.bytes.size() <= kShortLetterBytes)
    return link.outgoing.push_back({header, letter.bytes, letter.ticket});
  header.kind = Header::Kind::kOffer;
  link.outgoing.push_back({header});
  link.offered.emplace(header.number, std::move(letter));
}

absl::Status Mailbox::Match(Letter receive, const Arrival& arrival) {
  const Header& header = arrival.header;
  if (header.bytes != std::ssize(receive.bytes) || header.dtype != receive.dtype) {
    const std::string own = DescribeElements(std::ssize(receive.bytes), receive.dtype);
    receives_.push_front(std::move(receive));  // For Fail.
    return absl::FailedPreconditionError(
        absl::StrCat("the ranks disagree: ", peers_.Name(peers_.rank()), " calls receive of ", own,
                     ", but ", peers_.Name(arrival.peer), " calls send of ",
                     DescribeElements(header.bytes, header.dtype)));
  }
  receive.ticket->source = arrival.peer;
  if (header.kind == Header::Kind::kWhole) {
    std::ranges::copy(arrival.payload, receive.bytes.begin());
    receive.ticket->finished = true;
  } else {
    Link& link = links_[arrival.peer];
    link.outgoing.push_back({{.number = header.number, .kind = Header::Kind::kAcceptance}});
    link.accepted.push_back(std::move(receive));
  }
  return absl::OkStatus();
}

bool Mailbox::Awaits(int peer) const {
  return links_[peer].is_busy() || std::ranges::any_of(receives_, [&](const Letter& receive) {
           return Takes(receive, peer, receive.tag);
         });
}

absl::StatusOr<bool> Mailbox::Advance() {
  bool moved = false;
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (!Awaits(peer)) continue;
    ASSIGN_OR_RETURN(const bool came, AdvanceIncoming(peer));
    ASSIGN_OR_RETURN(const bool went, AdvanceOutgoing(peer));
    moved |= came || went;
  }
  return moved;
}

absl::StatusOr<bool> Mailbox::AdvanceOutgoing(int peer) {
  Link& link = links_[peer];
  if (link.outgoing.empty()) return false;
  Outgoing& next = link.outgoing.front();
  if (!std::exchange(link.is_sending, true)) {
    link.sending = {BytesOfStruct(next.header), next.payload};
    peers_.To(peer).Start({link.sending.data(), next.payload.empty() ? 1U : 2U});
  }
  const absl::StatusOr<bool> has_left = peers_.To(peer).Poll();
  if (!has_left.ok()) return At(peers_.Name(peer), has_left.status());
  if (!*has_left) return false;
  if (next.ticket != nullptr) next.ticket->finished = true;
  link.outgoing.pop_front();
  link.is_sending = false;
  return true;
}

absl::StatusOr<bool> Mailbox::AdvanceIncoming(int peer) {
  Link& link = links_[peer];
  const absl::StatusOr<bool> has_come = link.closed.ok() ? peers_.From(peer).Poll() : link.closed;
  if (!has_come.ok()) {
    // A peer may leave, unless a letter needs that very one.
    link.closed = has_come.status();
    const bool is_needed = !link.offered.empty() || !link.accepted.empty() ||
                           std::ranges::count(receives_, peer, &Letter::peer) > 0;
    const auto is_open = [](const Link& each) { return each.closed.ok(); };
    if (!is_needed && (receives_.empty() || std::ranges::count_if(links_, is_open) > 1))
      return false;
    return At(peers_.Name(peer), link.closed);
  }
  if (!*has_come) return false;
  if (!std::exchange(link.has_header, true)) {
    ASSIGN_OR_RETURN(const absl::Span<std::byte> payload, PlaceOfPayload(link));
    if (!payload.empty()) {
      Expect(peer, payload);
      return true;
    }
  }
  RETURN_IF_ERROR(Deliver(link));
  link.has_header = false;
  Expect(peer, BytesOfStruct(link.incoming.header));
  return true;
}

void Mailbox::Expect(int peer, absl::Span<std::byte> bytes) {
  links_[peer].receiving = bytes;
  peers_.From(peer).Start({&links_[peer].receiving, 1});
}

absl::StatusOr<absl::Span<std::byte>> Mailbox::PlaceOfPayload(Link& link) {
  const Header& header = link.incoming.header;
  if (header.kind > Header::Kind::kPiece || header.dtype > DType::kUInt32) return MalformedLetter();
  if (header.kind == Header::Kind::kPiece) {
    if (link.accepted.empty()) return MalformedLetter();
    return link.accepted.front().bytes.subspan(0, kLetterPieceBytes);
  }
  const size_t bytes = header.kind == Header::Kind::kWhole ? header.bytes : 0;
  if (bytes > kShortLetterBytes) return MalformedLetter();
  link.incoming.payload.resize(bytes);
  return absl::MakeSpan(link.incoming.payload);
}

absl::Status Mailbox::Deliver(Link& link) {
  const Arrival& arrival = link.incoming;
  if (arrival.header.kind == Header::Kind::kPiece) {
    Letter& letter = link.accepted.front();
    letter.bytes.remove_prefix(link.receiving.size());
    letter.ticket->finished = letter.bytes.empty();
    if (letter.bytes.empty()) link.accepted.pop_front();
    return absl::OkStatus();
  }
  if (arrival.header.kind == Header::Kind::kAcceptance) {
    const auto offer = link.offered.extract(arrival.header.number);
    if (!offer) return MalformedLetter();
    const Letter& letter = offer.mapped();
    for (size_t offset = 0; offset < letter.bytes.size(); offset += kLetterPieceBytes) {
      link.outgoing.push_back(
          {{.kind = Header::Kind::kPiece}, letter.bytes.subspan(offset, kLetterPieceBytes)});
    }
    link.outgoing.back().ticket = letter.ticket;
    return absl::OkStatus();
  }
  const auto match = std::ranges::find_if(
      receives_, [&](const Letter& each) { return Takes(each, arrival.peer, arrival.header.tag); });
  if (match == receives_.end()) {
    arrivals_.push_back(arrival);
    return absl::OkStatus();
  }
  Letter receive = std::move(*match);
  receives_.erase(match);
  return Match(std::move(receive), arrival);
}

void Mailbox::Fail(const absl::Status& error) {
  const auto fail = [&](const std::shared_ptr<Ticket>& ticket) {
    if (ticket != nullptr) *ticket = {.finished = true, .status = error};
  };
  for (const Letter& letter : receives_) fail(letter.ticket);
  for (const Link& link : links_) {
    for (const Outgoing& each : link.outgoing) fail(each.ticket);
    for (const auto& [number, letter] : link.offered) fail(letter.ticket);
    for (const Letter& letter : link.accepted) fail(letter.ticket);
  }
}

bool Mailbox::is_busy() const {
  return !receives_.empty() || std::ranges::any_of(links_, &Link::is_busy);
}

std::vector<int> Mailbox::Missing() const {
  std::vector<int> missing;
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (peer != peers_.rank() && Awaits(peer)) missing.push_back(peer);
  }
  return missing.empty() ? std::vector{peers_.rank()} : missing;
}

std::string Mailbox::NameOfWait() const {
  const auto receives = [](const Link& link) { return !link.accepted.empty(); };
  return !receives_.empty() || std::ranges::any_of(links_, receives) ? "receive" : "send";
}

}  // namespace pipeshard::collectives::internal
