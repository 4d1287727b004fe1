#include "pipeshard/launcher/control/slow_hosts.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr double kWindowSeconds = 2;
constexpr int kSlowWindows = 5;
constexpr double kTimesThePlan = 1.2;
constexpr double kTimesTheOthers = 1.5;
constexpr double kShareOfStep = 0.1;  // That a device must lose, to matter.

}  // namespace

std::map<DeviceId, PlannedDevice> PlannedComputeSeconds(const proto::Plan& plan) {
  const Cluster cluster = *PlannedCluster(plan);
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  std::map<std::pair<MeshId, DeviceSpec>, std::map<int, double>> known;  // By mesh, then by task.
  std::map<DeviceId, PlannedDevice> planned;
  for (int device = 0; device < std::ssize(places); ++device) {
    const auto [host, mesh, position] = places[device];
    if (!mesh.valid()) continue;
    const DeviceSpec& spec = cluster.DeviceOf(host);
    std::map<int, double>& of_task = known[{mesh, spec}];
    double seconds = 0;
    for (const proto::Instruction& instruction :
         MeshOf(ProgramOfSteps(plan), mesh).instructions()) {
      if (!instruction.has_run()) continue;
      const int task = TaskAt(plan.task_sets(instruction.run().task_set()), position);
      if (!of_task.contains(task)) {
        of_task[task] =
            ComputeSeconds(plan.tasks(task), spec, ArenaBytes(MeshOf(plan, mesh))).all();
      }
      seconds += of_task[task];
    }
    if (seconds > 0) planned[DeviceId(device)] = {host, seconds};
  }
  return planned;
}

void SlowHosts::AddStep(double step_seconds, const std::map<DeviceId, double>& compute_seconds) {
  window_.seconds += step_seconds;
  for (const auto& [device, seconds] : compute_seconds) {
    if (planned_.contains(device)) window_.compute_seconds[device] += seconds;
  }
  if (compute_seconds.empty() || window_.compute_seconds.empty()) return;
  ++window_.timed_steps;
  window_.timed_seconds += step_seconds;
  if (window_.seconds < kWindowSeconds) return;
  JudgeWindow();
  window_ = {};
}

// The hosts' lower median, which is the faster one of two.
double SlowHosts::TypicalPace() const {
  std::map<int, std::pair<double, double>> taken_and_planned;  // By host.
  for (const auto& [device, seconds] : window_.compute_seconds) {
    const PlannedDevice& plan = planned_.at(device);
    taken_and_planned[plan.host].first += seconds / window_.timed_steps;
    taken_and_planned[plan.host].second += plan.compute_seconds;
  }
  std::vector<double> paces;
  paces.reserve(taken_and_planned.size());
  for (const auto& [host, sums] : taken_and_planned) paces.push_back(sums.first / sums.second);
  std::ranges::sort(paces);
  return paces[(paces.size() - 1) / 2];
}

void SlowHosts::JudgeWindow() {
  const double typical = TypicalPace();
  const double step_seconds = window_.timed_seconds / window_.timed_steps;
  for (const auto& [device, sum] : window_.compute_seconds) {
    const auto [host, planned] = planned_.at(device);
    const double taken = sum / window_.timed_steps;
    const bool is_slow = taken >= planned * std::max(kTimesThePlan, kTimesTheOthers * typical) &&
                         taken - planned * typical >= kShareOfStep * step_seconds;
    int& in_a_row = slow_windows_[device];
    in_a_row = is_slow ? in_a_row + 1 : 0;
    if (in_a_row < kSlowWindows || !named_hosts_.insert(host).second) continue;
    warnings_.push_back(absl::StrFormat(
        "%s is slower than planned: device %d computes for %s of a step, %.1f times the "
        "plan's %s, while a typical host takes %.1f times its own; look for other work on it, or "
        "give its real figures in the cluster file",
        names_[host], device.value(), FormatSeconds(taken), taken / planned, FormatSeconds(planned),
        typical));
  }
}

std::vector<std::string> SlowHosts::TakeWarnings() { return std::exchange(warnings_, {}); }

}  // namespace pipeshard
