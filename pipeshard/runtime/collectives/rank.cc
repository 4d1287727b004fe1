#include "pipeshard/runtime/collectives/rank.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard::collectives::internal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::microseconds kSpinTime(200);

}  // namespace

Rank::Rank(Links links)
    : links_(std::move(links)),
      doorbell_(links_.cores_are_shared ? std::chrono::microseconds(0) : kSpinTime),
      timer_(&Rank::KeepTime, this) {}

Rank::~Rank() {
  {
    const std::lock_guard lock(timer_mutex_);
    stopping_ = true;
  }
  timer_woken_.notify_one();
  timer_.join();
}

Peers Rank::PeersOf(CommunicatorSpec spec) {
  return {std::move(spec), *links_.local, links_.network, doorbell_};
}

std::shared_ptr<Group> Rank::AddGroup(const CommunicatorSpec& spec) {
  const Lock lock(mutex_);
  auto group = std::make_shared<Group>(*this, spec);
  groups_.push_back(group.get());
  free_number_ = spec.id + Group::kNumbers;
  return group;
}

void Rank::RemoveGroup(std::shared_ptr<Group> group) {
  Lock lock(mutex_);
  group->BeginLeaving();
  RunUntil([&] { return group->MayClose(); }, links_.timeout_seconds, lock);
  std::erase(groups_, group.get());
  group.reset();
}

std::shared_ptr<Ticket> Rank::Issue(Group& group, absl::Span<const Collective> batch,
                                    std::shared_ptr<Ticket> ticket) {
  const Lock lock(mutex_);
  if (Group::Scope& scope = group.scope(); scope.ticket != nullptr) {
    scope.batch.insert(scope.batch.end(), batch.begin(), batch.end());
    return scope.ticket;
  }
  Append(group.queue(), {.batch = group.Prepare(batch), .ticket = ticket});
  if (group.queue()->entries.size() == 1) group.Advance();
  return ticket;
}

void Rank::Push(const std::shared_ptr<Queue>& queue, Queue::Entry entry) {
  const Lock lock(mutex_);
  Append(queue, std::move(entry));
}

void Rank::Append(const std::shared_ptr<Queue>& queue, Queue::Entry entry) {
  queue->entries.push_back(std::move(entry));
  if (!queue->error.ok()) return queue->Pop();
  if (std::ranges::count(busy_queues_, queue) == 0) busy_queues_.push_back(queue);
}

absl::Status Rank::Wait(const Ticket& ticket, double seconds) {
  Lock lock(mutex_);
  if (RunUntil([&] { return ticket.finished; }, seconds, lock)) return ticket.status;
  std::string message = absl::StrCat("the work is unfinished after ", FormatSeconds(seconds));
  for (const Group* group : groups_) {
    if (group->running() != nullptr) absl::StrAppend(&message, "; ", group->DescribeWait());
  }
  return absl::DeadlineExceededError(message);
}

bool Rank::RunUntil(absl::FunctionRef<bool()> is_done, double seconds, Lock& lock) {
  const bool has_deadline = std::isfinite(seconds);
  const Clock::time_point start = has_deadline ? Clock::now() : Clock::time_point();
  StallDetector detector(links_.timeout_seconds);
  int64_t progress = 0;
  int64_t watched_progress = -1;
  while (true) {
    const uint64_t rings = doorbell_.rings();
    if (is_done()) return true;
    bool moved = AdvanceQueues(lock);
    progress += moved ? 1 : 0;
    if (watch_is_due_.load(std::memory_order_relaxed)) {
      watch_is_due_ = false;
      const bool stalled = std::exchange(watched_progress, progress) == progress;
      for (Group* group : groups_) group->Watch(stalled);
      if (detector.HasStalled(progress)) TimeOut();
      moved = true;
    }
    if (has_deadline && std::chrono::duration<double>(Clock::now() - start).count() >= seconds) {
      return is_done();
    }
    if (!moved) doorbell_.Wait(rings);
  }
}

bool Rank::AdvanceQueues(Lock& lock) {
  bool moved = false;
  for (const std::shared_ptr<Queue>& queue : busy_queues_) moved |= Advance(*queue, lock);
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
    lock.unlock();
    function();
    lock.lock();
  }
  return true;
}

void Rank::TimeOut() {
  for (Group* group : groups_) {
    if (group->running() == nullptr) continue;
    group->Fail(absl::DeadlineExceededError(absl::StrCat(
        "nothing moved for ", FormatSeconds(links_.timeout_seconds), ": ", group->DescribeWait())));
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
    if (const Lock lock(mutex_, std::try_to_lock); lock.owns_lock()) {
      for (Group* group : groups_) group->Watch(/*stalled=*/false);
    } else {
      watch_is_due_ = true;
      doorbell_.Ring();
    }
  }
}

}  // namespace pipeshard::collectives::internal
