#include "pipeshard/worker/host_limits.h"

#include <algorithm>
#include <map>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr int kMaxDevicesOfWorker = 1024;
// About what a prepared instruction, collective or message takes.
constexpr double kEntryBytes = 128;

// A device prepares each collective, and each run of kernels between them, for each instruction.
struct TaskParts {
  double collectives = 0;
  double runs = 0;
};

TaskParts CountParts(const proto::Task& task) {
  TaskParts parts;
  bool is_in_run = false;
  for (const proto::Kernel& kernel : task.kernels()) {
    if (kernel.has_collective()) ++parts.collectives;
    if (!kernel.has_collective() && !is_in_run) ++parts.runs;
    is_in_run = !kernel.has_collective();
  }
  return parts;
}

// In floating point, since these products may pass any integer's range.
class PreparedSize {
 public:
  explicit PreparedSize(const proto::Plan& plan) : plan_(plan) {
    std::vector<TaskParts> tasks;
    for (const proto::Task& task : plan.tasks()) tasks.push_back(CountParts(task));
    for (const proto::TaskSet& set : plan.task_sets()) {
      TaskParts& most = task_sets_.emplace_back();
      for (const int task : set.tasks()) {
        most = {std::max(most.collectives, tasks[task].collectives),
                std::max(most.runs, tasks[task].runs)};
      }
    }
  }

  // For one device of the mesh.
  double BytesOn(MeshId mesh) const {
    double bytes = 0;
    for (const proto::Program& program : plan_.programs()) {
      for (const proto::Instruction& instruction : MeshOf(program, mesh).instructions()) {
        bytes += kEntryBytes + BytesOf(instruction, MeshOf(plan_, mesh).devices_size());
      }
    }
    return bytes;
  }

 private:
  double BytesOf(const proto::Instruction& instruction, int devices) const {
    if (instruction.has_run()) {
      const proto::RunTask& run = instruction.run();
      const auto& [collectives, runs] = task_sets_[run.task_set()];
      const auto slots = static_cast<double>(run.buffers_size() * sizeof(void*));
      const auto name = static_cast<double>(plan_.task_sets(run.task_set()).name().size());
      return name + collectives * kEntryBytes + runs * (kEntryBytes + slots);
    }
    double pieces = 0;
    const auto& transfer = instruction.has_send() ? instruction.send() : instruction.receive();
    for (const auto& part : transfer.parts()) pieces += plan_.routes(part.route()).pieces_size();
    return pieces / devices * kEntryBytes;
  }

  const proto::Plan& plan_;
  std::vector<TaskParts> task_sets_;
};

}  // namespace

absl::Status CheckHostLimits(const proto::Plan& plan, int host, int64_t free_bytes) {
  int devices = 0;
  std::map<MeshId, int> devices_by_mesh;
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (place.host != host || !place.mesh.valid()) continue;
    ++devices;
    ++devices_by_mesh[place.mesh];
  }
  if (devices > kMaxDevicesOfWorker) {
    return InvalidArgument("the plan has ", devices, " devices on host ", host,
                           "; a worker's limit is ", kMaxDevicesOfWorker);
  }
  const PreparedSize size(plan);
  double bytes = 0;
  for (const auto& [mesh, count] : devices_by_mesh) bytes += count * size.BytesOn(mesh);
  if (bytes <= static_cast<double>(free_bytes)) return absl::OkStatus();
  constexpr double kLargestShown = 0x1p62;
  return absl::ResourceExhaustedError(absl::StrCat(
      "the plan's instructions alone would take about ",
      FormatBytes(static_cast<int64_t>(std::min(bytes, kLargestShown))), " on host ", host,
      ", which has ", FormatBytes(free_bytes), " free; use fewer microbatches or more hosts"));
}

}  // namespace pipeshard
