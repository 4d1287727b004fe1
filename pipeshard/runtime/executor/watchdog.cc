#include "pipeshard/runtime/executor/watchdog.h"

#include <chrono>
#include <utility>

#include "pipeshard/base/failure/error_lines.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

// How long aborted devices get to leave their kernels, and to say what they waited for.
constexpr std::chrono::seconds kAbortGrace(1);
constexpr std::chrono::milliseconds kDescribeGrace(500);
constexpr size_t kMaxDevicesInMessage = 8;

}  // namespace

Watchdog::Watchdog(ThreadTeam& threads, std::vector<Watched> devices, FirstError& error,
                   Options options)
    : threads_(threads),
      devices_(std::move(devices)),
      error_(error),
      options_(std::move(options)),
      states_(devices_.size()),
      abort_devices_(error, [this] {
        for (const Watched& each : devices_) each.device->Abort();
      }) {}

absl::Status Watchdog::Run(std::function<absl::Status(int)> work, Detector detect) {
  RETURN_IF_ERROR(error());
  StallDetector stall(options_.timeout_seconds, progress(), &options_.progress_elsewhere);
  Start(std::move(work));
  while (!threads_.WaitFor(kWatchInterval)) {
    if (!error_.Conclude(detect()).ok()) {
      threads_.WaitFor(kAbortGrace);
      break;
    }
    if (stall.HasStalled(progress())) {
      TimeOut();
      break;
    }
  }
  return error();
}

void Watchdog::Start(std::function<absl::Status(int)> work) {
  work_ = std::move(work);
  {
    const std::lock_guard lock(mutex_);
    for (State& state : states_) state.is_busy = true;
  }
  threads_.Start([this](int index) { Finish(index, work_(index)); });
}

void Watchdog::Finish(int index, const absl::Status& outcome) {
  error_.Report(At(devices_[index].name, outcome));
  const std::lock_guard lock(mutex_);
  states_[index].outcome = outcome;
  states_[index].is_busy = false;
}

// A device says what it waited for only as it stops, which is after the report.
void Watchdog::TimeOut() {
  const absl::Status timeout = absl::DeadlineExceededError(absl::StrCat(
      "host ", options_.host, ": nothing moved for ", FormatSeconds(options_.timeout_seconds)));
  std::unique_lock lock(mutex_);
  for (size_t i = 0; i < devices_.size(); ++i) states_[i].stuck_in = devices_[i].device->running();
  lock.unlock();
  const bool is_first = error_.Conclude(timeout) == timeout;
  threads_.WaitFor(kAbortGrace);
  const std::string devices = JoinSome(DescribeStates(), kMaxDevicesInMessage, "\n  ");
  lock.lock();
  if (is_first && !devices.empty()) standstill_ = WithLine(timeout, "  ", devices);
}

absl::Status Watchdog::error() const {
  if (!error_.is_set()) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return standstill_.ok() ? error_.status() : standstill_;
}

int64_t Watchdog::progress() const {
  int64_t sum = 0;
  for (const Watched& each : devices_) sum += each.device->progress();
  return sum;
}

std::vector<std::string> Watchdog::DescribeUnfinished() const {
  threads_.WaitFor(kDescribeGrace);
  return DescribeStates();
}

// A device that does not stop is nearer to the cause than one that waits, so it comes first.
std::vector<std::string> Watchdog::DescribeStates() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> lines;
  std::vector<std::string> waits;
  for (size_t i = 0; i < devices_.size(); ++i) {
    const State& state = states_[i];
    const std::string& name = devices_[i].name;
    if (state.stuck_in != nullptr) {
      lines.push_back(absl::StrCat(name, ": ", *state.stuck_in, " is stuck in a kernel"));
    } else if (const std::string* running = devices_[i].device->running();
               state.is_busy && running != nullptr) {
      lines.push_back(absl::StrCat(name, ": ", *running, " is still in a kernel"));
    } else if (state.is_busy) {
      lines.push_back(absl::StrCat(name, ": its thread does not respond"));
    } else if (!state.outcome.message().empty()) {
      waits.push_back(absl::StrCat(name, ": ", state.outcome.message()));
    }
  }
  lines.insert(lines.end(), waits.begin(), waits.end());
  return lines;
}

}  // namespace pipeshard
