#include "pipeshard/launcher/control/task_series.h"

#include <algorithm>
#include <chrono>

#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

constexpr std::chrono::milliseconds kTick(50);
// A worker's own watchdog has the same timeout and can name the device, so it goes first.
constexpr double kWatchdogHeadStartSeconds = 1;
constexpr double kLongestLapSeconds = 2;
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

void TaskSeries::Start(Record& record, const char* method, const WorkerClient::Message& request) {
  const bool is_task = &record != &probes_[record.host].record;
  record.open = true;
  record.cancel = client_.Start(
      record.host, method, request, record.response.get(),
      [this, &record, is_task](absl::Status status) {
        const Lock lock(mutex_);
        record.open = false;
        record.status = std::move(status);
        if (is_task && !record.status.ok()) failures_.push_back(&record);
        call_ended_.notify_all();
      },
      is_task ? name_ : "");
}

absl::Status TaskSeries::Wait() {
  Lock lock(mutex_);
  absl::Status status = Watch(lock);
  if (status.ok()) return status;
  if (!limits_.cancelled()) {
    status = absl::Status(status.code(),
                          absl::StrCat(name_, " failed: ", status.message(), DescribeTasks()));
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
  double idle_seconds = 0;
  Stopwatch since_probe;
  int64_t open_before = OpenTasks();
  while (!limits_.cancelled()) {
    if (!failures_.empty()) return FindRootCause(lock);
    const int64_t open = OpenTasks();
    if (open == 0) return absl::OkStatus();
    if (std::exchange(open_before, open) != open) idle_seconds = 0;
    if (since_probe.seconds() > probe_seconds) {
      // Time for which this process was suspended is not held against the workers.
      idle_seconds += std::min(since_probe.Restart(), kLongestLapSeconds);
      if (DevicesHaveMoved()) idle_seconds = 0;
      if (idle_seconds > limits_.timeout_seconds + kWatchdogHeadStartSeconds) {
        RETURN_IF_ERROR(WorkerError(/*only_if_ended=*/false));
        return TimeoutError();
      }
    }
    if (call_ended_.wait_for(lock, kTick) == std::cv_status::timeout && OpenTasks() > 0) {
      RETURN_IF_ERROR(WorkerError(/*only_if_ended=*/true));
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
bool TaskSeries::DevicesHaveMoved() {
  bool moved = false;
  for (int host = 0; host < client_.hosts(); ++host) {
    Probe& probe = probes_[host];
    if (probe.record.open) continue;
    if (probe.record.response != nullptr && probe.record.status.ok()) {
      const auto& answer = static_cast<proto::Progress&>(*probe.record.response);
      moved |= std::exchange(probe.operations, answer.operations()) != answer.operations();
      probe.file_call = answer.file_call();
    }
    probe.record = {.host = host, .response = std::make_unique<proto::Progress>()};
    Start(probe.record, kGetProgress.name, proto::Done());
  }
  return moved;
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
    call_ended_.wait_for(lock, kTick);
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
  return absl::StrCat("\n  finished tasks: ", ListTasks(finished),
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
