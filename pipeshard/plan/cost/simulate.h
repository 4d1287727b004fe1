// The event simulator. It plays a plan's step, instruction by instruction, on a described
// cluster. It touches no device.
#pragma once

#include <vector>

#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct Simulation {
  // When one instruction runs, on the mesh's slowest device.
  struct Span {
    int instruction = 0;
    double begin = 0;
    double end = 0;
  };
  struct MeshTimes {
    std::vector<Span> spans;  // Of tasks, transfers and sums, in the order of the instructions.
    // The three add up to the step.
    double compute_seconds = 0;
    double collective_seconds = 0;  // In which the mesh only waits for its own collectives.
    double idle_seconds = 0;
  };

  double step_seconds = 0;
  std::vector<MeshTimes> meshes;
};

// The plan must be well formed, but need not fit in memory. The cluster must have its hosts.
Simulation Simulate(const proto::Plan& plan, const Cluster& cluster);

}  // namespace pipeshard
