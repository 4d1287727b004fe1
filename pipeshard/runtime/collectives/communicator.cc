// The public communicator: each call checks its arguments and hands a Collective to its rank.
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/collectives.h"
#include "pipeshard/runtime/collectives/arguments.h"
#include "pipeshard/runtime/collectives/rank.h"

namespace pipeshard::collectives {
namespace {

using enum Collective::Kind;
using internal::Group;
using internal::Ticket;

std::shared_ptr<Ticket> Issue(Group& group, Collective collective, Input input, Output output) {
  const absl::Status status = internal::Complete(collective, input, output, group.spec());
  if (status.ok()) return group.rank().Issue(group, {&collective, 1});
  const absl::Status refusal = At(NameOf(collective.kind), status);
  if (group.scope().ticket != nullptr) group.scope().ticket->status.Update(refusal);
  return Ticket::Failed(refusal);
}

std::vector<int64_t> Own(Counts counts) { return {counts.begin(), counts.end()}; }

}  // namespace

Communicator::Communicator(std::shared_ptr<Group> group)
    : group_(std::move(group)), stream_(group_->rank().shared_from_this(), group_->queue()) {}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  if (this == &other) return *this;
  Leave();
  group_ = std::move(other.group_);
  stream_ = std::move(other.stream_);
  return *this;
}

Communicator::~Communicator() { Leave(); }

void Communicator::Leave() {
  if (group_ != nullptr)
    stream_.rank_->RemoveGroup(std::move(group_), stream_.rank_->links().timeout_seconds);
}

int Communicator::rank() const { return group_->spec().rank; }
int Communicator::size() const { return static_cast<int>(group_->spec().members.size()); }

Stream& Communicator::stream() { return stream_; }

Stream Communicator::CreateStream() { return {stream_.rank_, std::make_shared<internal::Queue>()}; }

Work Communicator::Send(Input input, int peer) {
  return WorkOf(Issue(*group_, {.kind = kSend, .peer = peer}, input, {}));
}

Work Communicator::Receive(Output output, int peer) {
  return WorkOf(Issue(*group_, {.kind = kReceive, .peer = peer}, {}, output));
}

Work Communicator::Broadcast(Input input, Output output, int root) {
  return WorkOf(Issue(*group_, {.kind = kBroadcast, .peer = root}, input, output));
}

Work Communicator::Reduce(Input input, Output output, int root, ReduceOp op) {
  return WorkOf(Issue(*group_, {.kind = kReduce, .op = op, .peer = root}, input, output));
}

Work Communicator::AllReduce(Input input, Output output, ReduceOp op) {
  return WorkOf(Issue(*group_, {.kind = kAllReduce, .op = op}, input, output));
}

Work Communicator::AllGather(Input part, Output whole, Counts counts) {
  return WorkOf(Issue(*group_, {.kind = kAllGather, .counts = Own(counts)}, part, whole));
}

Work Communicator::ReduceScatter(Input whole, Output part, ReduceOp op, Counts counts) {
  return WorkOf(
      Issue(*group_, {.kind = kReduceScatter, .op = op, .counts = Own(counts)}, whole, part));
}

Work Communicator::Gather(Input part, Output whole, int root, Counts counts) {
  return WorkOf(
      Issue(*group_, {.kind = kGather, .counts = Own(counts), .peer = root}, part, whole));
}

Work Communicator::Scatter(Input whole, Output part, int root, Counts counts) {
  return WorkOf(
      Issue(*group_, {.kind = kScatter, .counts = Own(counts), .peer = root}, whole, part));
}

Work Communicator::AllToAll(Input input, Output output, Counts input_counts, Counts output_counts) {
  return WorkOf(
      Issue(*group_,
            {.kind = kAllToAll, .counts = Own(input_counts), .output_counts = Own(output_counts)},
            input, output));
}

Work Communicator::Coalesce(absl::FunctionRef<void()> scope) {
  Group::Scope& open = group_->scope();
  if (open.ticket != nullptr) {
    scope();
    return WorkOf(open.ticket);
  }
  open.ticket = std::make_shared<Ticket>(Ticket{.issued = false});
  scope();
  const auto [batch, ticket] = std::exchange(open, {});
  ticket->issued = true;
  ticket->finished = !ticket->status.ok();
  if (!ticket->finished) group_->rank().IssueScope(*group_, batch, ticket);
  return WorkOf(ticket);
}

absl::Status Communicator::Barrier() {
  return WorkOf(group_->rank().Issue(*group_, {{.kind = kBarrier}})).Synchronize();
}

void Communicator::Abort(absl::string_view reason) { group_->Abort(reason); }

Work Communicator::WorkOf(std::shared_ptr<Ticket> ticket) const {
  return {ticket == nullptr ? nullptr : stream_.rank_, std::move(ticket)};
}

}  // namespace pipeshard::collectives
