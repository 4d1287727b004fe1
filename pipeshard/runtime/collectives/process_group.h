// A communicator of processes for torch.distributed. Its work moves by itself, and its ranks meet
// by whatever way the caller has.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/collectives/rank.h"
#include "pipeshard/runtime/collectives/transports.h"

namespace pipeshard::collectives::internal {

struct Process {
  std::string name;  // For messages.
  int machine = 0;
  std::string address;
  int id = 0;  // If it is among the processes that this one sees.
};

// Elements in the caller's memory.
struct Run {
  std::byte* data = nullptr;
  int64_t count = 0;
};

// A collective. A whole is one run of equal parts, or a run for each rank, which may overlap
// another only as in place. What the rank does not use has none.
struct Call {
  Collective::Kind kind = Collective::Kind::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  Collective::Route route = Collective::Route::kHere;
  std::vector<Run> inputs;
  std::vector<Run> outputs;
};

// Thread-safe. It does not keep its group open.
class Pending {
 public:
  Pending(const std::shared_ptr<Rank>& rank, std::shared_ptr<Ticket> ticket)
      : rank_(rank), ticket_(std::move(ticket)) {}

  // Returns whether it has finished.
  bool Await(double seconds, bool is_urgent) const;
  // If it is unfinished, kDeadlineExceeded, with whom it waits for.
  absl::Status status() const;
  int source() const { return ticket_->source; }

 private:
  std::weak_ptr<Rank> rank_;
  std::shared_ptr<Ticket> ticket_;
};

// Once it is connected, any thread may use it. Bad arguments give kInvalidArgument at once.
class ProcessGroup {
 public:
  // With `is_local`, all ranks share a loopback interface, and nothing listens elsewhere.
  static absl::StatusOr<std::unique_ptr<ProcessGroup>> Open(int rank, bool is_local);
  // It first runs what is unfinished, but only for as long as that moves.
  ~ProcessGroup();

  // Whoever has it can send to this rank.
  std::string address() const { return transports_->network->address(); }
  // Gives a barrier.
  absl::StatusOr<Pending> Connect(const std::vector<Process>& processes, double timeout_seconds);

  // As one batch. `is_awaited` says that a wait follows at once.
  absl::StatusOr<Pending> Issue(const std::vector<Call>& calls, bool is_awaited);
  absl::StatusOr<Pending> Post(Letter letter);
  void Abort(absl::string_view reason) { group_->Abort(reason); }

 private:
  explicit ProcessGroup(int rank) : own_(rank) {}

  const int own_;
  const std::shared_ptr<Transports> transports_ = std::make_shared<Transports>();
  std::shared_ptr<Rank> rank_;
  std::shared_ptr<Group> group_;
};

}  // namespace pipeshard::collectives::internal
