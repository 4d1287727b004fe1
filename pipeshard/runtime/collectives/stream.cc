#include "pipeshard/base/status.h"
#include "pipeshard/runtime/collectives.h"
#include "pipeshard/runtime/collectives/rank.h"

namespace pipeshard::collectives {
namespace {

using internal::Ticket;

// Waiting for an open scope could never end, and refuses the scope's whole batch.
absl::Status CheckIssued(Ticket& ticket) {
  if (ticket.issued) return absl::OkStatus();
  ticket.status.Update(InvalidArgument(
      "a coalescing scope cannot wait for its own operations; wait for the work that it returns"));
  return ticket.status;
}

}  // namespace

Work::Work(std::shared_ptr<internal::Rank> rank, std::shared_ptr<Ticket> ticket)
    : rank_(std::move(rank)), ticket_(std::move(ticket)) {}

void Work::Wait(Stream& stream) const {
  if (ticket_ == nullptr) return;
  const absl::Status status = stream.rank_ == rank_
                                  ? CheckIssued(*ticket_)
                                  : InvalidArgument("a stream cannot wait for another rank's work");
  stream.rank_->Push(stream.queue_, {.awaited = status.ok() ? ticket_ : Ticket::Failed(status)});
}

absl::Status Work::Synchronize(double seconds) const {
  if (!(seconds >= 0)) return InvalidArgument("cannot wait for ", seconds, " seconds");
  if (ticket_ == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(CheckIssued(*ticket_));
  return rank_->Wait(*ticket_, seconds);
}

Stream::Stream(std::shared_ptr<internal::Rank> rank, std::shared_ptr<internal::Queue> queue)
    : rank_(std::move(rank)), queue_(std::move(queue)) {}

void Stream::Enqueue(std::function<void()> function) {
  rank_->Push(queue_, {.function = std::move(function)});
}

Work Stream::Record() {
  auto ticket = std::make_shared<Ticket>();
  rank_->Push(queue_, {.ticket = ticket});
  return {rank_, std::move(ticket)};
}

}  // namespace pipeshard::collectives
