#include "pipeshard/runtime/collectives/rank.h"

#include <algorithm>
#include <chrono>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/runtime/transport/spin_lock.h"

namespace pipeshard::collectives::internal {
namespace {

constexpr std::chrono::microseconds kSpinTime(200);
constexpr double kForeverSeconds = 1e8;  // Keeps the clock's arithmetic in range.

}  // namespace

Rank::Rank(Links links)
    : links_(std::move(links)),
      doorbell_(links_.cores_are_shared ? std::chrono::microseconds(0) : kSpinTime),
      detector_(links_.timeout_seconds),
      timer_(&Rank::KeepTime, this) {
  if (links_.is_asynchronous) helper_ = std::thread(&Rank::Help, this);
}

Rank::~Rank() {
  {
    const std::scoped_lock lock(timer_mutex_, mutex_);
    stopping_ = true;
  }
  timer_woken_.notify_one();
  helper_woken_.notify_one();
  timer_.join();
  if (helper_.joinable()) helper_.join();
}

Peers Rank::PeersOf(CommunicatorSpec spec) {
  return {std::move(spec), *links_.local, links_.network, doorbell_};
}

Rank::Lock Rank::Enter() {
  Lock lock(mutex_, std::try_to_lock);
  if (lock.owns_lock()) return lock;
  ++contenders_;
  lock.lock();
  --contenders_;
  return lock;
}

bool Rank::IsBusy() const { return std::ranges::any_of(groups_, &Group::is_waiting); }

std::shared_ptr<Group> Rank::AddGroup(const CommunicatorSpec& spec) {
  const Lock lock = Enter();
  auto group = std::make_shared<Group>(*this, spec);
  groups_.push_back(group.get());
  free_number_ = spec.id + Group::kNumbers;
  return group;
}

void Rank::RemoveGroup(std::shared_ptr<Group> group, double seconds) {
  Lock lock = Enter();
  group->BeginLeaving();
  RunUntil([&] { return group->MayClose(); }, seconds, /*is_urgent=*/true, lock);
  // Nobody may wait at the doorbell as the last channels close.
  while (has_driver_) {
    doorbell_.Ring();
    followers_woken_.wait_for(lock, kWatchInterval);
  }
  std::erase(groups_, group.get());
  group.reset();
}

std::shared_ptr<Ticket> Rank::Issue(Group& group, absl::Span<const Collective> batch,
                                    bool is_awaited) {
  const Lock lock = Enter();
  if (Group::Scope& scope = group.scope(); scope.ticket != nullptr) {
    scope.batch.insert(scope.batch.end(), batch.begin(), batch.end());
    return scope.ticket;
  }
  if (!IsBusy()) ++progress_;
  const std::shared_ptr<Prepared>& prepared = group.Prepare(batch);
  if (group.FinishesAtOnce(prepared.get())) return nullptr;
  auto ticket = std::make_shared<Ticket>();
  Append(group.queue(), {.batch = prepared, .ticket = ticket});
  FindDriver(is_awaited);
  return ticket;
}

void Rank::IssueScope(Group& group, absl::Span<const Collective> batch,
                      std::shared_ptr<Ticket> ticket) {
  const Lock lock = Enter();
  if (!IsBusy()) ++progress_;
  Append(group.queue(), {.batch = group.Prepare(batch), .ticket = std::move(ticket)});
  if (group.queue()->entries.size() == 1) group.Advance();
}

void Rank::Post(Group& group, Letter letter) {
  const Lock lock = Enter();
  if (!IsBusy()) ++progress_;
  group.Post(std::move(letter));
  if (group.AdvanceLetters()) ++progress_;
  FindDriver(/*is_awaited=*/false);
}

void Rank::FindDriver(bool is_awaited) {
  if (has_driver_) return doorbell_.Ring();
  if (links_.is_asynchronous && !is_awaited && IsBusy()) helper_woken_.notify_one();
}

void Rank::Push(const std::shared_ptr<Queue>& queue, Queue::Entry entry) {
  const Lock lock = Enter();
  Append(queue, std::move(entry));
}

void Rank::Append(const std::shared_ptr<Queue>& queue, Queue::Entry entry) {
  queue->entries.push_back(std::move(entry));
  if (!queue->error.ok()) return queue->Pop();
  if (std::ranges::count(busy_queues_, queue) == 0) busy_queues_.push_back(queue);
}

absl::Status Rank::Wait(const Ticket& ticket, double seconds) {
  Lock lock = Enter();
  if (RunUntil([&] { return ticket.finished; }, seconds, /*is_urgent=*/true, lock))
    return ticket.status;
  std::string message = absl::StrCat("the work is unfinished after ", FormatSeconds(seconds));
  for (const Group* group : groups_) {
    if (group->is_waiting()) absl::StrAppend(&message, "; ", group->DescribeWait());
  }
  return absl::DeadlineExceededError(message);
}

bool Rank::Await(const Ticket& ticket, double seconds, bool is_urgent) {
  Lock lock = Enter();
  return RunUntil([&] { return ticket.finished; }, seconds, is_urgent, lock);
}

void Rank::Drain(double still_seconds) {
  Lock lock = Enter();
  for (int64_t before = -1; std::exchange(before, progress_) != progress_;)
    RunUntil([&] { return !IsBusy(); }, still_seconds, /*is_urgent=*/true, lock);
}

bool Rank::RunUntil(absl::FunctionRef<bool()> is_done, double seconds, bool is_urgent, Lock& lock) {
  if (is_done()) return true;
  Waiter waiter = {.is_done = is_done, .is_urgent = is_urgent};
  if (seconds < kForeverSeconds) {
    waiter.deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                         std::chrono::duration<double>(seconds));
  }
  while (has_driver_ && !is_done() && !waiter.is_late()) Follow(waiter, lock);
  if (!has_driver_) Drive(waiter, lock);
  return is_done();
}

void Rank::Follow(Waiter& waiter, Lock& lock) {
  followers_.push_back(&waiter);
  followers_woken_.wait_until(lock, waiter.deadline.value_or(Clock::now() + kWatchInterval));
  std::erase(followers_, &waiter);
  if (std::exchange(waiter.is_woken, false)) --contenders_;
}

void Rank::Drive(const Waiter& waiter, Lock& lock) {
  has_driver_ = true;
  while (true) {
    const uint64_t rings = doorbell_.rings();
    if (waiter.is_done()) break;
    bool moved = AdvanceQueues(lock);
    progress_ += moved ? 1 : 0;
    if (watch_is_due_.load(std::memory_order_relaxed)) {
      Watch();
      moved = true;
    }
    if (waiter.is_late()) break;
    GiveWay(lock);
    if (moved) continue;
    const bool may_spin = waiter.is_urgent || std::ranges::any_of(followers_, &Waiter::is_urgent);
    lock.unlock();
    doorbell_.Wait(rings, may_spin);
    lock.lock();
  }
  has_driver_ = false;
  if (!links_.is_asynchronous) return;
  followers_woken_.notify_all();
  FindDriver(/*is_awaited=*/false);
}

// A mutex is not fair, and the driver may have a long run ahead.
void Rank::GiveWay(Lock& lock) {
  for (Waiter* follower : followers_) {
    if (follower->is_woken || !(follower->is_done() || follower->is_late())) continue;
    follower->is_woken = true;
    ++contenders_;
    followers_woken_.notify_all();
  }
  if (contenders_ == 0) return;
  lock.unlock();
  SpinUntil([&] { return contenders_ == 0; });
  lock.lock();
}

bool Rank::AdvanceQueues(Lock& lock) {
  bool moved = false;
  for (const std::shared_ptr<Queue>& queue : busy_queues_) moved |= Advance(*queue, lock);
  for (Group* group : groups_) moved |= group->AdvanceLetters();
  std::erase_if(busy_queues_, [](const auto& queue) { return queue->entries.empty(); });
  return moved;
}

bool Rank::Advance(Queue& queue, Lock& lock) {
  if (queue.entries.empty()) return false;
  Queue::Entry& entry = queue.entries.front();
  if (entry.batch != nullptr) return queue.group->Advance();
  if (entry.awaited != nullptr && !entry.awaited->finished) return false;
  if (entry.awaited != nullptr && !entry.awaited->status.ok()) {
    const absl::Status error = entry.awaited->status;
    if (queue.group != nullptr) queue.group->Fail(error);
    queue.Fail(error);
    return true;
  }
  const std::function<void()> function = std::move(entry.function);
  queue.Pop();
  if (function) {
    is_in_function_ = true;
    lock.unlock();
    function();
    lock.lock();
    is_in_function_ = false;
  }
  return true;
}

void Rank::Watch() {
  watch_is_due_ = false;
  const bool stalled = std::exchange(watched_progress_, progress_) == progress_;
  for (Group* group : groups_) group->Watch(stalled);
  if (!detector_.HasStalled(progress_)) return;
  ++progress_;
  for (Group* group : groups_) {
    if (!group->is_waiting()) continue;
    group->Fail(absl::DeadlineExceededError(
        absl::StrCat("the timeout ran out, as nothing moved for ",
                     FormatSeconds(links_.timeout_seconds), ": ", group->DescribeWait())));
  }
}

void Rank::Wake() {
  doorbell_.Ring();
  timer_woken_.notify_one();
}

void Rank::KeepTime() {
  Lock timer_lock(timer_mutex_);
  while (!stopping_) {
    timer_woken_.wait_for(timer_lock, kWatchInterval);
    const Lock lock(mutex_, std::try_to_lock);
    if (!lock.owns_lock() || (has_driver_ && !is_in_function_)) {
      watch_is_due_ = true;
      doorbell_.Ring();
      continue;
    }
    for (Group* group : groups_) group->Watch(/*stalled=*/false);
    FindDriver(/*is_awaited=*/false);
  }
}

void Rank::Help() {
  Lock lock(mutex_);
  const auto is_idle = [&] { return !IsBusy(); };
  while (!stopping_) {
    if (has_driver_ || is_idle()) {
      helper_woken_.wait(lock);
    } else {
      Drive({is_idle}, lock);
    }
  }
}

}  // namespace pipeshard::collectives::internal
