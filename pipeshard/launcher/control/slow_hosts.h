// Finds the hosts that hold a job back.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct PlannedDevice {
  int host = 0;
  double compute_seconds = 0;  // In a step.
};

// By device, without the idle ones.
std::map<int, PlannedDevice> PlannedComputeSeconds(const proto::Plan& plan);

// Compares what devices' kernels take with what was planned. A plan's figures may be wrong for the
// whole cluster, so a host must also be slower than the others, and stay so for ten seconds.
class SlowHosts {
 public:
  SlowHosts() = default;
  // `names` says what a warning calls each host.
  SlowHosts(std::map<int, PlannedDevice> planned, std::vector<std::string> names)
      : planned_(std::move(planned)), names_(std::move(names)) {}

  // `compute_seconds` is by device, and empty for a step that was not timed.
  void AddStep(double step_seconds, const std::map<int, double>& compute_seconds);
  // Each host is named once.
  std::vector<std::string> TakeWarnings();

 private:
  // Some seconds of steps.
  struct Window {
    double seconds = 0;
    int timed_steps = 0;
    double timed_seconds = 0;
    std::map<int, double> compute_seconds;  // By device, summed over the timed steps.
  };

  // A pace is the time taken, in multiples of the planned time.
  double TypicalPace() const;
  void JudgeWindow();

  std::map<int, PlannedDevice> planned_;
  std::vector<std::string> names_;
  Window window_;
  std::map<int, int> slow_windows_;  // By device: the latest ones in a row.
  std::set<int> named_hosts_;
  std::vector<std::string> warnings_;
};

}  // namespace pipeshard
