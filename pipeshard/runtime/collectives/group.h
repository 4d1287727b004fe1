#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/base/failure/first_error.h"
#include "pipeshard/runtime/collectives/mailbox.h"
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
  static constexpr int kNumbers = 3;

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
  bool has_letters() const { return mailbox_ != nullptr && mailbox_->is_busy(); }
  bool is_waiting() const { return running() != nullptr || has_letters(); }

  // Null once it has failed. The reference lasts until the next call.
  const std::shared_ptr<Prepared>& Prepare(absl::Span<const Collective> batch);
  // Starts it if nothing is ahead. Unless it finishes, it must then join the queue.
  bool FinishesAtOnce(const Prepared* prepared);
  // Advances the running operation, and returns whether anything changed.
  bool Advance();
  // Likewise for its mailbox.
  void Post(Letter letter);
  bool AdvanceLetters();

  // Takes in news from other threads and ranks.
  void Listen();
  // Call it after each watch interval. `stalled` says that the rank waits and nothing has moved.
  void Watch(bool stalled);
  // Says what it waits for.
  std::string DescribeWait() const;

  // Closes its channels, so that no peer reaches this rank's memory, and tells the other ranks.
  void Fail(const absl::Status& error);
  void Abort(absl::string_view reason);

  void BeginLeaving();
  bool MayClose();

 private:
  // Whether it has failed, or is about to.
  bool IsInTrouble();
  void MeetError(const absl::Status& error);
  std::vector<int> Missing() const;
  void FailWith(const absl::Status& error);

  Rank& rank_;
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  Scope scope_;
  std::deque<std::shared_ptr<Prepared>> recent_;  // Loops issue the same batches again and again.
  Monitor monitor_;
  std::unique_ptr<CpuCommunicator> communicator_;
  std::unique_ptr<Mailbox> mailbox_;
  // A channel also closes when its peer fails, so this error waits a little for the peer's own.
  absl::Status closed_;
  int intervals_since_trouble_ = 0;

  FirstError abort_;  // Other threads report to it, and the rank then fails with it.
};

}  // namespace pipeshard::collectives::internal
