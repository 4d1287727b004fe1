// A schedule is data: for each mesh, the order of its passes.
#pragma once

#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/compiler/compile.h"

namespace pipeshard {

// Without a kWeightGradient pass, kBackward does its work too.
enum class Direction { kForward, kBackward, kWeightGradient };

struct Pass {
  Direction direction = Direction::kForward;
  int stage = 0;
  int microbatch = 0;
};

struct PipelineShape {
  Schedule schedule = Schedule::k1F1B;
  int meshes = 1;
  int stages = 1;  // As many as meshes; or, if the schedule shares meshes, a larger multiple.
  int microbatches = 1;
  bool joins = false;  // Then all forward passes come first, whatever the schedule.

  MeshId MeshOf(int stage) const;
  IdRange<MeshId> mesh_ids() const { return IdRange<MeshId>(meshes); }
  auto operator<=>(const PipelineShape&) const = default;
};

// Whether it puts several stages on each mesh.
bool SharesMeshes(Schedule schedule);
// Whether it has kWeightGradient passes.
bool SplitsBackward(Schedule schedule);
// As on the command line.
const char* NameOf(Schedule schedule);

using PassOrders = ByMesh<std::vector<Pass>>;

// Each stage takes its microbatches in order. Any number of them will do.
PassOrders OrderPasses(const PipelineShape& shape);

// The most microbatches that a stage holds between two of its passes. Each span has buffers of its
// own.
struct Holding {
  double forward_to_backward = 1;
  double forward_to_last = 1;
  double backward_to_last = 0;
};

// By stage.
std::vector<Holding> HoldingsOf(const PipelineShape& shape, const PassOrders& orders);

struct StageTimes {
  double forward = 0;
  double backward = 0;         // All of it,
  double weight_gradient = 0;  // of which this part can wait.
  // Between this stage and the one before it, either way. Two stages on one mesh do not pay it.
  double transfer = 0;
};

struct PassEvent {
  double time = 0;
  bool is_start = false;
  Pass pass;
};

// The start and the end of every pass, in order of time. A pass starts when its mesh is free and
// the neighbour's pass for its microbatch has arrived. Values that skip stages have then arrived
// too. Even if passes take no time, a pass's end comes before the start of any that waits for it.
std::vector<PassEvent> PlayPasses(const PipelineShape& shape, const PassOrders& orders,
                                  const std::vector<StageTimes>& times);

// The time of the last of those events, in time linear in the passes.
double PipelineSeconds(const PipelineShape& shape, const PassOrders& orders,
                       const std::vector<StageTimes>& times);

}  // namespace pipeshard
