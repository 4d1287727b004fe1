#include "pipeshard/runtime/collectives/monitor.h"

#include <algorithm>
#include <set>

#include "pipeshard/base/status.h"

namespace pipeshard::collectives::internal {
namespace {

// A rank that waits says so in every watch interval.
constexpr int kIntervalsUntilSilent = 6;

}  // namespace

Monitor::Monitor(Peers peers) : links_(peers.size() - 1), peers_(std::move(peers)) {
  peers_.OpenAll();
  for (int place = 0; place < std::ssize(links_); ++place) {
    Link& link = links_[place];
    link.peer = place < peers_.rank() ? place : place + 1;
    link.incoming_bytes = {reinterpret_cast<std::byte*>(&link.incoming), sizeof(Notice)};
    link.outgoing_bytes = {reinterpret_cast<std::byte*>(&link.outgoing), sizeof(Notice)};
    peers_.From(link.peer).Start({&link.incoming_bytes, 1});
  }
}

absl::Status Monitor::Poll(Peers* data) {
  for (Link& link : links_) {
    Receive(link);
    if (data != nullptr && link.farewell_at_bytes == data->traffic(link.peer).received_bytes) {
      link.farewell_at_bytes.reset();
      Post(link, {.kind = Notice::Kind::kFarewell});
    }
    Send(link);
  }
  // A loss comes second, since the rank may have gone after it heard of the failure.
  for (const Link& link : links_) {
    if (!link.lost || link.done || !failure_.ok()) continue;
    failure_ = absl::UnavailableError(
        absl::StrCat(peers_.Name(link.peer), " is lost: its process or its connection has ended"));
  }
  return failure_;
}

void Monitor::Age() {
  for (Link& link : links_) {
    if (!link.awaited.empty() && ++link.quiet_intervals > kIntervalsUntilSilent) {
      link.awaited.clear();
    }
  }
}

void Monitor::FindEnded(absl::FunctionRef<bool(int host)> has_ended) {
  for (Link& link : links_) {
    link.lost |= link.has_ended;
    link.has_ended = has_ended(peers_.spec().members[link.peer].host);
  }
}

void Monitor::ReportWaiting(absl::Span<const int> ranks) {
  Notice notice;
  notice.number = static_cast<int32_t>(std::min(ranks.size(), notice.awaited.size()));
  std::copy_n(ranks.begin(), notice.number, notice.awaited.begin());
  for (Link& link : links_) {
    if (!link.done) Post(link, notice);
  }
}

void Monitor::ReportFailure(const absl::Status& error) {
  Notice notice = {.kind = Notice::Kind::kFailed, .number = static_cast<int32_t>(error.code())};
  error.message().copy(notice.text.data(), notice.text.size() - 1);
  for (Link& link : links_) Post(link, notice);
  has_ended_ = true;
}

void Monitor::ReportLeaving(Peers& data) {
  for (Link& link : links_) {
    Post(link, {.kind = Notice::Kind::kLeaving, .sent_bytes = data.traffic(link.peer).sent_bytes});
  }
  has_ended_ = true;
}

// A network may drop what it has accepted when the channel closes, so those peers must answer.
bool Monitor::MayClose() const {
  return std::ranges::all_of(links_, [&](const Link& link) {
    return link.done || link.lost || (peers_.IsLocal(link.peer) && !link.sending);
  });
}

std::vector<int> Monitor::FindSilent(std::vector<int> awaited) const {
  std::set<int> seen = {peers_.rank()};
  std::vector<int> silent;
  while (!awaited.empty()) {
    const int rank = awaited.back();
    awaited.pop_back();
    if (rank < 0 || rank >= peers_.size() || !seen.insert(rank).second) continue;
    const std::vector<int>& next = links_[rank < peers_.rank() ? rank : rank - 1].awaited;
    if (next.empty()) silent.push_back(rank);
    awaited.insert(awaited.end(), next.begin(), next.end());
  }
  std::ranges::sort(silent);
  return silent;
}

// A notice that has not left yet is out of date, and gives way.
void Monitor::Post(Link& link, const Notice& notice) {
  if (has_ended_) return;
  link.queued = notice;
  Send(link);
}

void Monitor::Send(Link& link) {
  ChannelEnd& end = peers_.To(link.peer);
  while (!link.deaf && (link.sending || link.queued)) {
    if (!link.sending) {
      link.outgoing = *std::exchange(link.queued, std::nullopt);
      end.Start({&link.outgoing_bytes, 1});
    }
    const absl::StatusOr<bool> sent = end.Poll();
    link.deaf = !sent.ok();
    link.sending = sent.ok() && !*sent;
    if (link.sending) return;
  }
}

void Monitor::Receive(Link& link) {
  ChannelEnd& end = peers_.From(link.peer);
  while (!link.lost) {
    const absl::StatusOr<bool> arrived = end.Poll();
    link.lost = !arrived.ok();
    if (link.lost || !*arrived) return;
    Read(link);
    end.Start({&link.incoming_bytes, 1});
  }
}

void Monitor::Read(Link& link) {
  Notice& notice = link.incoming;
  link.awaited.clear();
  link.done |= notice.kind != Notice::Kind::kWaiting;
  if (notice.kind == Notice::Kind::kWaiting) {
    const auto ranks = absl::MakeConstSpan(notice.awaited).subspan(0, notice.number);
    link.awaited.assign(ranks.begin(), ranks.end());
    link.quiet_intervals = 0;
  } else if (notice.kind == Notice::Kind::kLeaving) {
    link.farewell_at_bytes = notice.sent_bytes;
  } else if (notice.kind == Notice::Kind::kFailed) {
    notice.text.back() = '\0';
    failure_.Update({static_cast<absl::StatusCode>(notice.number), notice.text.data()});
  }
}

}  // namespace pipeshard::collectives::internal
