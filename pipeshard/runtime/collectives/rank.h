#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/runtime/collectives/group.h"
#include "pipeshard/runtime/collectives/join.h"

namespace pipeshard::collectives::internal {

// Runs one rank's streams, inside its user's waits. One thread at a time drives them, and other
// waiters follow it. Its timer keeps time and, while the user is away, passes on the news of
// failures. An asynchronous rank also has a helper, which drives when nobody else does.
class Rank : public std::enable_shared_from_this<Rank> {
 public:
  explicit Rank(Links links);
  ~Rank();

  const Links& links() const { return links_; }
  Peers PeersOf(CommunicatorSpec spec);
  // No communicator of this rank has this number or a higher one.
  int free_number() const { return free_number_; }

  std::shared_ptr<Group> AddGroup(const CommunicatorSpec& spec);
  // It waits so long for the other ranks to take what it has sent.
  void RemoveGroup(std::shared_ptr<Group> group, double seconds);

  // Starts the batch if nothing is ahead of it, or adds it to the group's open scope. Gives null if
  // it has finished at once. The helper leaves what `is_awaited` to the wait that follows.
  std::shared_ptr<Ticket> Issue(Group& group, absl::Span<const Collective> batch,
                                bool is_awaited = true);
  // For the batch of a scope that has closed, whose ticket has been handed out.
  void IssueScope(Group& group, absl::Span<const Collective> batch, std::shared_ptr<Ticket> ticket);
  void Post(Group& group, Letter letter);
  void Push(const std::shared_ptr<Queue>& queue, Queue::Entry entry);
  absl::Status Wait(const Ticket& ticket, double seconds);
  // Returns whether it has finished. A waiter that is in no hurry leaves its core to others.
  bool Await(const Ticket& ticket, double seconds, bool is_urgent);
  // Runs all work, unless nothing has moved for so long.
  void Drain(double still_seconds);

  // For any thread: makes the rank look for aborts.
  void Wake();

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;

  struct Waiter {
    bool is_late() const { return deadline && Clock::now() >= *deadline; }

    absl::FunctionRef<bool()> is_done;
    std::optional<Clock::time_point> deadline = {};
    bool is_urgent = false;
    bool is_woken = false;  // It then counts among the contenders.
  };

  Lock Enter();
  bool IsBusy() const;
  void Append(const std::shared_ptr<Queue>& queue, Queue::Entry entry);
  void FindDriver(bool is_awaited);
  // Returns false if the time ran out first.
  bool RunUntil(absl::FunctionRef<bool()> is_done, double seconds, bool is_urgent, Lock& lock);
  void Follow(Waiter& waiter, Lock& lock);
  void Drive(const Waiter& waiter, Lock& lock);
  void GiveWay(Lock& lock);
  bool AdvanceQueues(Lock& lock);
  bool Advance(Queue& queue, Lock& lock);
  void Watch();
  void KeepTime();
  void Help();

  const Links links_;
  Doorbell doorbell_;
  int free_number_ = 0;

  std::mutex mutex_;  // The driver holds it, but not asleep or in the user's functions.
  std::atomic<int> contenders_ = 0;  // For that.
  std::vector<Group*> groups_;
  std::vector<std::shared_ptr<Queue>> busy_queues_;
  bool has_driver_ = false;
  bool is_in_function_ = false;
  std::vector<Waiter*> followers_;
  std::condition_variable followers_woken_;
  std::condition_variable helper_woken_;
  int64_t progress_ = 0;
  int64_t watched_progress_ = -1;
  StallDetector detector_;

  std::atomic<bool> watch_is_due_ = false;
  std::atomic<bool> stopping_ = false;
  std::mutex timer_mutex_;
  std::condition_variable timer_woken_;
  std::thread timer_;
  std::thread helper_;
};

}  // namespace pipeshard::collectives::internal
