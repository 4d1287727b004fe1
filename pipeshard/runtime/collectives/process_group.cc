#include "pipeshard/runtime/collectives/process_group.h"

#include <algorithm>
#include <fstream>

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/runtime/algorithms/signature.h"
#include "pipeshard/runtime/collectives/arguments.h"

namespace pipeshard::collectives::internal {
namespace {

// A group's timeout may be half an hour. But all ranks are there when they connect, and an exit
// must not hang.
constexpr double kConnectingSeconds = 60;
constexpr double kLeavingSeconds = 3;

// In shared memory, UCX takes a process for alive until its parent has waited for it.
bool IsZombie(int id) {
  std::string line;
  std::getline(std::ifstream(absl::StrCat("/proc/", id, "/stat")), line);
  return line.compare(line.rfind(')') + 1, 2, " Z") == 0;
}

// Gives all of the runs as one, and lists them if there are several.
template <typename Byte>
Run Listed(const std::vector<Run>& runs, std::vector<Byte*>& parts, std::vector<int64_t>& counts) {
  if (runs.size() <= 1) return runs.empty() ? Run() : runs[0];
  Run all;
  for (const Run& run : runs) {
    parts.push_back(run.data);
    counts.push_back(run.count);
    all = {run.count > 0 ? run.data : all.data, all.count + run.count};
  }
  return all;
}

absl::StatusOr<Collective> CollectiveOf(const Call& call, const CommunicatorSpec& spec) {
  Collective collective = {
      .kind = call.kind, .op = call.op, .peer = call.root, .route = call.route};
  if (call.kind == Collective::Kind::kBarrier) return collective;
  const bool trades = call.kind == Collective::Kind::kAllToAll;
  const Run input = Listed(call.inputs, collective.input_parts, collective.counts);
  const Run output = Listed(call.outputs, collective.output_parts,
                            trades ? collective.output_counts : collective.counts);
  RETURN_IF_ERROR(At(NameOf(call.kind), Complete(collective, {call.dtype, input.data, input.count},
                                                 {call.dtype, output.data, output.count}, spec)));
  return collective;
}

}  // namespace

bool Pending::Await(double seconds, bool is_urgent) const {
  const std::shared_ptr<Rank> rank = rank_.lock();
  return rank == nullptr || rank->Await(*ticket_, seconds, is_urgent);
}

absl::Status Pending::status() const {
  const std::shared_ptr<Rank> rank = rank_.lock();
  return rank == nullptr ? ticket_->status : rank->Wait(*ticket_, 0);
}

absl::StatusOr<std::unique_ptr<ProcessGroup>> ProcessGroup::Open(int rank, bool is_local) {
  std::unique_ptr<ProcessGroup> group(new ProcessGroup(rank));
  ASSIGN_OR_RETURN(
      group->transports_->network,
      CreateNetwork({.host = rank, .address = is_local ? "127.0.0.1:0" : "0.0.0.0:0"}));
  return group;
}

ProcessGroup::~ProcessGroup() {
  if (group_ == nullptr) return;
  rank_->Drain(kLeavingSeconds);
  rank_->RemoveGroup(std::move(group_), kLeavingSeconds);
}

absl::StatusOr<Pending> ProcessGroup::Connect(const std::vector<Process>& processes,
                                              double timeout_seconds) {
  RETURN_IF_ERROR(CheckTimeout(timeout_seconds));
  CommunicatorSpec spec = {.rank = own_};
  std::vector<std::string> addresses;
  for (const Process& process : processes) {
    const int number = static_cast<int>(addresses.size());
    spec.members.push_back({.device = DeviceId(number),
                            .host = number,
                            .island = process.machine,
                            .name = process.name});
    addresses.push_back(process.address);
  }
  const auto neighbours =
      std::ranges::count(processes, processes.at(own_).machine, &Process::machine);
  rank_ =
      std::make_shared<Rank>(Links{.local = &transports_->local,
                                   .network = transports_->network.get(),
                                   .owner = transports_,
                                   .timeout_seconds = timeout_seconds,
                                   .cores_are_shared = neighbours > UsableCores(),
                                   .is_asynchronous = true,
                                   .has_ended = [processes](int host) {
                                     return processes[host].id > 0 && IsZombie(processes[host].id);
                                   }});
  group_ = rank_->AddGroup(spec);
  RETURN_IF_ERROR(transports_->network->Connect(
      addresses, std::min(timeout_seconds, kConnectingSeconds), [] { return false; }));
  return Issue({Call()}, /*is_awaited=*/true);
}

absl::StatusOr<Pending> ProcessGroup::Issue(const std::vector<Call>& calls, bool is_awaited) {
  std::vector<Collective> batch;
  for (const Call& call : calls) {
    ASSIGN_OR_RETURN(batch.emplace_back(), CollectiveOf(call, group_->spec()));
  }
  const std::shared_ptr<Ticket> ticket = rank_->Issue(*group_, batch, is_awaited);
  return Pending(rank_,
                 ticket != nullptr ? ticket : std::make_shared<Ticket>(Ticket{.finished = true}));
}

absl::StatusOr<Pending> ProcessGroup::Post(Letter letter) {
  const int size = static_cast<int>(group_->spec().members.size());
  if (letter.peer >= size || letter.peer < (letter.is_sent ? 0 : Letter::kAnyPeer))
    return InvalidArgument("there is no rank ", letter.peer, " among ", size);
  const std::shared_ptr<Ticket> ticket = letter.ticket = std::make_shared<Ticket>();
  rank_->Post(*group_, std::move(letter));
  return Pending(rank_, ticket);
}

}  // namespace pipeshard::collectives::internal
