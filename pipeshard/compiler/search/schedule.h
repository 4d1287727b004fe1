// A schedule is data: for each stage, the order of its passes.
#pragma once

#include <vector>

#include "pipeshard/compiler/compile.h"

namespace pipeshard {

enum class Direction { kForward, kBackward };

struct Pass {
  Direction direction = Direction::kForward;
  int microbatch = 0;
};

using PassOrders = std::vector<std::vector<Pass>>;

PassOrders OrderPasses(Schedule schedule, int stages, int microbatches);

// As on the command line.
const char* NameOf(Schedule schedule);

struct StageTimes {
  double forward = 0;
  double backward = 0;
  double transfer = 0;  // Between this stage and the one before it, either way.
};

struct PassEvent {
  double time = 0;
  bool is_start = false;
  int stage = 0;
  Pass pass;
};

// The start and the end of every pass, in order of time. A pass starts when its stage is free and
// the neighbour's pass for its microbatch has arrived. Values that skip stages have then arrived
// too.
std::vector<PassEvent> Simulate(const PassOrders& orders, const std::vector<StageTimes>& times);

}  // namespace pipeshard
