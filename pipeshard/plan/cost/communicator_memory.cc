#include "pipeshard/plan/cost/communicator_memory.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "pipeshard/plan/query/overlap.h"

namespace pipeshard {

int64_t NcclCommunicatorBytes(const Cluster& cluster) {
  constexpr double kChannelBytesPerSecond = 15e9;
  constexpr int64_t kChannelBytes = int64_t{10} << 20;
  const double channels =
      std::clamp(cluster.inside_host.bytes_per_second / kChannelBytesPerSecond, 2.0, 32.0);
  return std::llround(channels) * kChannelBytes;
}

int CommunicatorsOfMesh(const proto::Plan& plan, MeshId mesh) {
  std::set<int> groups;
  std::set<std::pair<int, int>> task_sets;  // With the stream.
  for (const proto::Program& program : plan.programs()) {
    for (const proto::Instruction& step : MeshOf(program, mesh).instructions()) {
      if (step.has_run()) task_sets.emplace(step.run().task_set(), step.stream());
      if (step.has_send()) groups.insert(step.send().group());
      if (step.has_receive()) groups.insert(step.receive().group());
      if (step.has_all_reduce()) groups.insert(step.all_reduce().group());
    }
  }
  const MeshPlace place = PlaceIn(MeshOf(plan, mesh), 0);
  std::set<std::pair<MeshAxes, int>> own_groups;
  for (const auto& [set, stream] : task_sets) {
    for (const proto::Kernel& kernel : plan.tasks(TaskAt(plan.task_sets(set), 0)).kernels()) {
      const MeshAxes axes = kernel.collective().tiles().axes();
      if (place.GroupSize(axes) > 1) own_groups.emplace(axes, StreamOf(kernel, stream));
    }
  }
  return static_cast<int>(groups.size() + own_groups.size());
}

}  // namespace pipeshard
