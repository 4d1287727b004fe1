#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/base/failure/first_error.h"
#include "pipeshard/runtime/device.h"
#include "pipeshard/runtime/executor/thread_team.h"

namespace pipeshard {

// Is asked after each watch interval of a wait. It returns a reason to stop that the devices cannot
// see, such as a cancelled call.
using Detector = absl::FunctionRef<absl::Status()>;

// Waits for devices, each on its thread of a team. Their errors, a detector's and a standstill all
// go to one FirstError. Whoever reports there first, the devices are aborted. One thread at a time
// may Run, and any thread may make the other calls.
class Watchdog {
 public:
  struct Watched {
    Device* device = nullptr;
    std::string name;  // Comes before its errors.
  };
  struct Options {
    int host = 0;
    double timeout_seconds = 0;
    std::function<int64_t()> progress_elsewhere;  // As for StallDetector.
  };

  // `devices` is by thread. They, the threads and `error` must outlive the watchdog, and the
  // watchdog must outlive the threads' work.
  Watchdog(ThreadTeam& threads, std::vector<Watched> devices, FirstError& error, Options options);

  // Calls work(i) on thread i, and returns error(). After an error it starts nothing, and waits
  // only a second for a device that is inside a kernel. It allocates nothing while all goes well.
  absl::Status Run(std::function<absl::Status(int)> work, Detector detect);

  // The first error. If that is a standstill of these devices, with what each was doing.
  absl::Status error() const;
  // The kernels and transfers that the devices have finished.
  int64_t progress() const;
  // After an error, a line on each device that had not finished: what it was at, and whom it waited
  // for. It takes at most half a second.
  std::vector<std::string> DescribeUnfinished() const;

 private:
  // Of one device, in the latest run.
  struct State {
    bool is_busy = false;
    absl::Status outcome;
    const std::string* stuck_in = nullptr;  // The operation whose kernel has timed out.
  };

  void Start(std::function<absl::Status(int)> work);
  void Finish(int index, const absl::Status& outcome);
  void TimeOut();
  std::vector<std::string> DescribeStates() const;

  ThreadTeam& threads_;
  const std::vector<Watched> devices_;
  FirstError& error_;
  const Options options_;
  std::function<absl::Status(int)> work_;

  mutable std::mutex mutex_;
  std::vector<State> states_;
  absl::Status standstill_;

  const FirstError::CleanUp abort_devices_;
};

}  // namespace pipeshard
