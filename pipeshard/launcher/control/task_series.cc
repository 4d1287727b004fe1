#include "pipeshard/launcher/control/task_series.h"

#include <algorithm>
#include <chrono>

#include "pipeshard/base/failure/error_lines.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

// A worker's own watchdog has the same timeout and can name the device, so it goes first.
constexpr double kWatchdogHeadStartSeconds = 1;

// How long after an error its cause may still come to light.
constexpr double kRootCauseSeconds = 0.25;

std::string ListTasks(std::vector<std::string> tasks) {
  constexpr size_t kShown = 8;
  return tasks.empty() ? "none" : JoinSome(std::move(tasks), kShown, "; ");
}

}  // namespace

TaskSeries::TaskSeries(WorkerClient& client, std::string name, const WaitLimits& limits)
    : client_(client), name_(std::move(name)), limits_(limits), probes_(client.hosts()) {}

TaskSeries::~TaskSeries() {
  Lock lock(mutex_);
  CancelAll(lock);
}

WorkerClient::OnEnd TaskSeries::Open(Record& record) {
  const bool is_task = &record != &probes_[record.host].record;
  record.open = true;
  return [this, &record, is_task](absl::Status status) {
    const Lock lock(mutex_);
    record.open = false;
    record.status = std::move(status);
    if (is_task && !record.status.ok()) failures_.push_back(&record);
    call_ended_.notify_all();
  };
}

absl::Status TaskSeries::Wait() {
  Lock lock(mutex_);
  absl::Status status = Watch(lock);
  if (status.ok()) return status;
  if (!limits_.cancelled()) {
    status = WithLine(At(name_ + " failed", status), DescribeTasks());
  }
  CancelAll(lock);
  return status;
}

std::vector<int> TaskSeries::EndWithin(std::chrono::milliseconds time) {
  Lock lock(mutex_);
  call_ended_.wait_for(lock, time, [&] { return OpenTasks() == 0; });
  std::vector<int> silent;
  for (const Record& task : tasks_) {
    if (task.open || absl::IsUnavailable(task.status)) silent.push_back(task.host);
  }
  CancelAll(lock);
  for (const Record* failure : failures_) failure->response->Clear();
  return silent;
}

absl::Status TaskSeries::Watch(Lock& lock) {
  const double probe_seconds = std::min(1.0, limits_.timeout_seconds / 4);
  const auto is_decided = [&] { return !failures_.empty() || OpenTasks() == 0; };
  StallDetector stall(limits_.timeout_seconds + kWatchdogHeadStartSeconds);
  for (Stopwatch since_probe; !limits_.cancelled();) {
    if (call_ended_.wait_for(lock, kWatchInterval, is_decided)) {
      if (limits_.cancelled()) break;
      return failures_.empty() ? absl::OkStatus() : FindRootCause(lock);
    }
    RETURN_IF_ERROR(WorkerError(/*only_if_ended=*/true));
    if (since_probe.seconds() > probe_seconds) {
      since_probe.Restart();
      RenewProbes();
    }
    if (stall.HasStalled(progress())) {
      RETURN_IF_ERROR(WorkerError(/*only_if_ended=*/false));
      return TimeoutError();
    }
  }
  return absl::CancelledError(absl::StrCat("interrupted during ", name_));
}

absl::Status TaskSeries::TimeoutError() const {
  for (int host = 0; host < client_.hosts(); ++host) {
    if (probes_[host].file_call.empty()) continue;
    return absl::DeadlineExceededError(absl::StrCat(
        "host ", host, ": ", probes_[host].file_call, " has made no progress for ",
        limits_.timeout_seconds, " s; if the storage is only slow, raise the timeout"));
  }
  return absl::DeadlineExceededError(
      absl::StrCat("nothing has moved for ", limits_.timeout_seconds,
                   " s; if the work is only slow, raise the timeout"));
}

// Reads the answers to the last probes, and sends the next. Every host counts, since an open task
// may be waiting for a host whose own task belongs to an earlier series.
void TaskSeries::RenewProbes() {
  for (int host = 0; host < client_.hosts(); ++host) {
    Probe& probe = probes_[host];
    if (probe.record.open) continue;
    if (probe.record.response != nullptr && probe.record.status.ok()) {
      const auto& answer = static_cast<proto::Progress&>(*probe.record.response);
      probe.operations = answer.operations();
      probe.file_call = answer.file_call();
    }
    probe.record = {.host = host};
    Start(probe.record, kGetProgress, proto::Done(), /*series=*/"");
  }
}

int64_t TaskSeries::progress() const {
  int64_t sum = std::ssize(tasks_) - OpenTasks();
  for (const Probe& probe : probes_) sum += probe.operations;
  return sum;
}

// When one worker dies or refuses its input, its peers fail too, and their word may come first.
absl::Status TaskSeries::FindRootCause(Lock& lock) {
  const Stopwatch waiting;
  while (true) {
    RETURN_IF_ERROR(WorkerError(/*only_if_ended=*/false));
    for (const Record* failure : failures_) {
      if (absl::IsInvalidArgument(failure->status)) return TaskError(*failure);
    }
    if (waiting.seconds() > kRootCauseSeconds) return TaskError(*failures_.front());
    call_ended_.wait_for(lock, kWatchInterval);
  }
}

absl::Status TaskSeries::TaskError(const Record& record) const {
  const char* reach = absl::IsUnavailable(record.status) ? ": a connection was lost" : "";
  return At(absl::StrCat("host ", record.host, reach), record.status);
}

absl::Status TaskSeries::WorkerError(bool only_if_ended) const {
  for (int host = 0; host < client_.hosts(); ++host) {
    const std::optional<WorkerFault> fault = client_.lease().FindFault(host);
    if (fault && (fault->has_ended || !only_if_ended)) {
      return absl::UnavailableError(
          absl::StrCat("the worker of host ", host, " ", fault->description));
    }
  }
  return absl::OkStatus();
}

std::string TaskSeries::DescribeTasks() const {
  std::vector<std::string> finished;
  std::vector<std::string> failed;
  std::vector<std::string> open;
  for (const Record& task : tasks_) {
    std::vector<std::string>& list = task.open ? open : task.status.ok() ? finished : failed;
    list.push_back(absl::StrCat(task.name, " on host ", task.host));
  }
  return absl::StrCat("  finished tasks: ", ListTasks(finished),
                      "\n  failed tasks:   ", ListTasks(failed),
                      "\n  open tasks:     ", ListTasks(open));
}

// Returns when no call can touch a record any more.
void TaskSeries::CancelAll(Lock& lock) {
  std::vector<const Record*> open;
  for (const Record& task : tasks_) {
    if (task.open) open.push_back(&task);
  }
  for (const Probe& probe : probes_) {
    if (probe.record.open) open.push_back(&probe.record);
  }
  for (const Record* record : open) record->cancel();
  call_ended_.wait(lock, [&] { return std::ranges::none_of(open, &Record::open); });
}

int64_t TaskSeries::OpenTasks() const { return std::ranges::count_if(tasks_, &Record::open); }

}  // namespace pipeshard
