// Finds the hosts that hold a job back.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct PlannedDevice {
  int host = 0;
  double compute_seconds = 0;  // In a step.
};

// Without the idle devices.
std::map<DeviceId, PlannedDevice> PlannedComputeSeconds(const proto::Plan& plan);

// Compares what devices' kernels take with what was planned. A plan's figures may be wrong for the
// whole cluster, so a host must also be slower than the others, and stay so for ten seconds.
class SlowHosts {
 public:
  SlowHosts() = default;
  // `names` says what a warning calls each host.
  SlowHosts(std::map<DeviceId, PlannedDevice> planned, std::vector<std::string> names)
      : planned_(std::move(planned)), names_(std::move(names)) {}

  // `compute_seconds` is empty for a step that was not timed.
  void AddStep(double step_seconds, const std::map<DeviceId, double>& compute_seconds);
  // Each host is named once.
  std::vector<std::string> TakeWarnings();

 private:
  // Some seconds of steps.
  struct Window {
    double seconds = 0;
    int timed_steps = 0;
    double timed_seconds = 0;
    std::map<DeviceId, double> compute_seconds;  // Summed over the timed steps.
  };

  // A pace is the time taken, in multiples of the planned time.
  double TypicalPace() const;
  void JudgeWindow();

  std::map<DeviceId, PlannedDevice> planned_;
  std::vector<std::string> names_;
  Window window_;
  std::map<DeviceId, int> slow_windows_;  // The latest ones in a row.
  std::set<int> named_hosts_;
  std::vector<std::string> warnings_;
};

}  // namespace pipeshard
