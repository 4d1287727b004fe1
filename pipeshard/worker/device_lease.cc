#include "pipeshard/worker/device_lease.h"

#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "pipeshard/base/clock.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

constexpr std::chrono::milliseconds kLeasePoll(100);
// A job that follows another at once may come before that one's end has been noticed.
constexpr double kHandoverSeconds = 2;
// For the devices of a job that has left to finish their kernels, and for its memory to be freed.
constexpr double kFreeingSeconds = 10;

double SecondsSince(int64_t clock) {
  return static_cast<double>(ClockNanoseconds() - clock) * 1e-9;
}

// A caller's text as one short line of ASCII.
std::string Tidy(absl::string_view text) {
  constexpr size_t kMostBytes = 200;
  return absl::CHexEscape(text.substr(0, kMostBytes));
}

std::string NameOfAttempt(const Attempt& attempt) {
  if (attempt.job.empty()) return "a caller without a job";
  return absl::StrCat("job ", Tidy(attempt.job), ", attempt ", attempt.number);
}

}  // namespace

DeviceLease::DeviceLease(bool is_required, Hooks hooks)
    : is_required_(is_required), hooks_(std::move(hooks)) {}

absl::Status DeviceLease::Hold(const Attempt& attempt, const std::string& description,
                               absl::FunctionRef<bool()> is_gone,
                               absl::FunctionRef<void(const proto::LeaseEvent&)> send) {
  const std::string name = absl::StrCat(NameOfAttempt(attempt), " (", Tidy(description), ")");
  Lock lock(mutex_);
  if (absl::Status taken = Take(lock, attempt, is_gone); !taken.ok()) {
    Log(lock, absl::StrCat("refused ", name, ": ", taken.message()));
    return taken;
  }
  if (latest_.job != attempt.job) ++jobs_served_;
  latest_ = attempt;
  holder_ = Holder{attempt, Tidy(description), ClockNanoseconds()};
  Log(lock, "leased to " + name);

  std::optional<bool> told_draining;
  while (holder_->end.ok()) {
    if (told_draining != is_draining_) {
      told_draining = is_draining_;
      proto::LeaseEvent event;
      event.set_is_draining(is_draining_);
      lock.unlock();
      send(event);
      lock.lock();
    } else if (is_gone()) {
      holder_->end = absl::UnavailableError("its launcher has left, or has stopped answering");
    } else {
      changed_.wait_for(lock, kLeasePoll);
    }
  }
  return Release(lock);
}

absl::Status DeviceLease::Take(Lock& lock, const Attempt& attempt,
                               absl::FunctionRef<bool()> is_gone) {
  if (attempt.job.empty()) return InvalidArgument("a lease is for an attempt of a job");
  for (const int64_t asked = ClockNanoseconds(); !is_gone(); changed_.wait_for(lock, kLeasePoll)) {
    if (is_draining_) return absl::UnavailableError("it is draining, and takes no new job");
    RETURN_IF_ERROR(CheckNotReplaced(attempt));
    if (!holder_) return absl::OkStatus();
    if (holder_->attempt == attempt) {
      return InvalidArgument("it is another host of this job too, under another address");
    }
    if (holder_->end.ok() && holder_->attempt.job == attempt.job) {
      holder_->end = absl::AbortedError(absl::StrCat("attempt ", attempt.number, " took over"));
      changed_.notify_all();
    }
    if (holder_->end.ok() && SecondsSince(asked) > kHandoverSeconds) return HeldByAnother();
    if (SecondsSince(asked) > kFreeingSeconds) {
      return absl::UnavailableError(absl::StrCat("its devices are still stuck in ",
                                                 NameOfAttempt(holder_->attempt), "; restart it"));
    }
  }
  return absl::CancelledError("the call was cancelled");
}

absl::Status DeviceLease::Release(Lock& lock) {
  const Holder holder = *holder_;
  const absl::Status error = At("the job has lost this worker", holder.end);
  const auto end_job = [&] {
    lock.unlock();
    hooks_.end_job(error);
    lock.lock();
  };
  end_job();
  changed_.wait(lock, [&] { return open_calls_.empty(); });
  end_job();  // One of those calls may have loaded a plan.
  Log(lock, absl::StrFormat("freed from %s after %.1f s: %s", NameOfAttempt(holder.attempt),
                            SecondsSince(holder.since), holder.end.message()));
  holder_.reset();
  changed_.notify_all();
  return error;
}

absl::Status DeviceLease::Serve(Call call, absl::FunctionRef<absl::Status()> serve) {
  const std::string name = NameOfAttempt(call.attempt);
  Lock lock(mutex_);
  if (absl::Status held = CheckHolds(call.attempt); !held.ok()) {
    // The calls that trail a lease as it ends are no news.
    if (call.attempt != latest_) Log(lock, absl::StrCat("rejected a call of ", name));
    return held;
  }
  const auto open = open_calls_.insert(open_calls_.end(), {std::move(call), ClockNanoseconds()});
  const absl::Cleanup close = [&] {
    if (!lock.owns_lock()) lock.lock();
    open_calls_.erase(open);
    if (holder_ && !holder_->end.ok()) changed_.notify_all();
  };
  lock.unlock();
  absl::Status status = serve();
  lock.lock();
  if (!status.ok() && holder_ && holder_->end.ok()) {
    Log(lock, absl::StrCat(open->call.method, " of ", name, " failed: ", Tidy(status.message())));
  }
  return status;
}

absl::Status DeviceLease::CheckHolds(const Attempt& attempt) const {
  if (!holder_ && !is_required_) return absl::OkStatus();
  RETURN_IF_ERROR(CheckNotReplaced(attempt));
  if (holder_ && holder_->end.ok()) {
    return holder_->attempt == attempt ? absl::OkStatus() : HeldByAnother();
  }
  return absl::UnavailableError(
      "the job holds no lease on this worker, which has restarted or did not hear from the "
      "launcher for several seconds");
}

absl::Status DeviceLease::CheckNotReplaced(const Attempt& attempt) const {
  if (attempt.job != latest_.job || attempt.number >= latest_.number) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "attempt ", attempt.number, " of this job has been replaced by attempt ", latest_.number));
}

absl::Status DeviceLease::HeldByAnother() const {
  return absl::FailedPreconditionError(
      absl::StrFormat("it has been leased for %.0f s to %s (%s)", SecondsSince(holder_->since),
                      NameOfAttempt(holder_->attempt), holder_->description));
}

void DeviceLease::LogRefusal(const std::string& line) {
  Lock lock(mutex_);
  Log(lock, line);
}

void DeviceLease::Drain() {
  const Lock lock(mutex_);
  is_draining_ = true;
  changed_.notify_all();
}

bool DeviceLease::is_held() const {
  const Lock lock(mutex_);
  return holder_.has_value();
}

bool DeviceLease::IsHeldByOtherThan(const Attempt& attempt) const {
  const Lock lock(mutex_);
  return holder_ && holder_->attempt != attempt;
}

void DeviceLease::Describe(proto::WorkerStatus& status) const {
  const Lock lock(mutex_);
  status.set_is_draining(is_draining_);
  status.set_jobs_served(jobs_served_);
  if (!holder_) return;
  proto::WorkerStatus::Job& job = *status.mutable_job();
  job.set_id(Tidy(holder_->attempt.job));
  job.set_attempt(holder_->attempt.number);
  job.set_description(holder_->description);
  job.set_seconds(SecondsSince(holder_->since));
  for (const OpenCall& open : open_calls_) {
    if (open.call.series.empty()) continue;  // A question about progress.
    proto::WorkerStatus::OpenCall& call = *job.add_open_calls();
    call.set_series(Tidy(open.call.series));
    call.set_method(open.call.method);
    call.set_seconds(SecondsSince(open.since));
  }
}

// A line is not repeated, and a log that is slow to write holds up no other call.
void DeviceLease::Log(Lock& lock, const std::string& line) {
  if (!hooks_.log || std::exchange(last_line_, line) == line) return;
  lock.unlock();
  hooks_.log(line);
  lock.lock();
}

}  // namespace pipeshard
