#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/base/failure/first_error.h"
#include "pipeshard/runtime/collectives/monitor.h"
#include "pipeshard/runtime/collectives/queue.h"
#include "pipeshard/runtime/cpu/communicator.h"

namespace pipeshard::collectives::internal {

class Rank;

struct Prepared {
  std::vector<Collective> batch;
  std::unique_ptr<BatchOperation> operation;
};

// The state behind a Communicator. Its rank's lock guards all of it but the spec and Abort.
class Group {
 public:
  // Each takes this many numbers of communicators, from that of its spec.
  static constexpr int kNumbers = 2;

  // What a coalescing scope has gathered. The ticket holds the first refusal.
  struct Scope {
    std::vector<Collective> batch;
    std::shared_ptr<Ticket> ticket;
  };

  Group(Rank& rank, const CommunicatorSpec& spec);
  ~Group();

  Rank& rank() const { return rank_; }
  const CommunicatorSpec& spec() const { return monitor_.peers().spec(); }
  const std::shared_ptr<Queue>& queue() const { return queue_; }
  Scope& scope() { return scope_; }
  // The operation at the front of its queue, if there is one.
  const Prepared* running() const;

  // Null once it has failed.
  std::shared_ptr<Prepared> Prepare(absl::Span<const Collective> batch);
  // Advances the running operation, and returns whether anything changed.
  bool Advance();

  // Takes in news from other threads and ranks.
  void Listen();
  // Call it after each watch interval. `stalled` says that the rank waits and nothing has moved.
  void Watch(bool stalled);
  // Says what the running operation waits for.
  std::string DescribeWait() const;

  // Closes its channels, so that no peer reaches this rank's memory, and tells the other ranks.
  void Fail(const absl::Status& error);
  void Abort(absl::string_view reason);

  void BeginLeaving();
  bool MayClose();

 private:
  void FailWith(const absl::Status& error);

  Rank& rank_;
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  Scope scope_;
  std::deque<std::shared_ptr<Prepared>> recent_;  // Loops issue the same batches again and again.
  Monitor monitor_;
  std::unique_ptr<CpuCommunicator> communicator_;
  // A channel also closes when its peer fails, so this error waits a little for the peer's own.
  absl::Status closed_;
  int intervals_since_trouble_ = 0;

  FirstError abort_;  // Other threads report to it, and the rank then fails with it.
};

}  // namespace pipeshard::collectives::internal
