#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/runtime/collectives/group.h"
#include "pipeshard/runtime/collectives/join.h"

namespace pipeshard::collectives::internal {

// Runs one rank's streams, inside its user's waits. Its own thread only keeps time and, while the
// user is away, passes on the news of failures.
class Rank : public std::enable_shared_from_this<Rank> {
 public:
  explicit Rank(Links links);
  ~Rank();

  const Links& links() const { return links_; }
  Peers PeersOf(CommunicatorSpec spec);
  // No communicator of this rank has this number or a higher one.
  int free_number() const { return free_number_; }

  std::shared_ptr<Group> AddGroup(const CommunicatorSpec& spec);
  void RemoveGroup(std::shared_ptr<Group> group);

  // Starts the batch if nothing is ahead of it, or adds it to the group's open scope.
  std::shared_ptr<Ticket> Issue(Group& group, absl::Span<const Collective> batch,
                                std::shared_ptr<Ticket> ticket = std::make_shared<Ticket>());
  void Push(const std::shared_ptr<Queue>& queue, Queue::Entry entry);
  absl::Status Wait(const Ticket& ticket, double seconds);

  // For any thread: makes the rank look for aborts.
  void Wake();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void Append(const std::shared_ptr<Queue>& queue, Queue::Entry entry);
  // Returns false if the time ran out first.
  bool RunUntil(absl::FunctionRef<bool()> is_done, double seconds, Lock& lock);
  bool AdvanceQueues(Lock& lock);
  static bool Advance(Queue& queue, Lock& lock);
  void TimeOut();
  void KeepTime();

  const Links links_;
  Doorbell doorbell_;
  int free_number_ = 0;

  std::mutex mutex_;  // Held during a wait, but not during the user's functions.
  std::vector<Group*> groups_;
  std::vector<std::shared_ptr<Queue>> busy_queues_;

  std::atomic<bool> watch_is_due_ = false;
  std::mutex timer_mutex_;
  std::condition_variable timer_woken_;
  bool stopping_ = false;
  std::thread timer_;
};

}  // namespace pipeshard::collectives::internal
