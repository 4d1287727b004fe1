// Chooses what the user left open: the stages, their meshes and cuts, and the microbatches.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/search/costs.h"
#include "pipeshard/compiler/search/schedule.h"

namespace pipeshard {

struct Pipeline {
  int64_t batch = 1;
  int microbatches = 1;
  Schedule schedule = Schedule::k1F1B;
  std::vector<VirtualMesh> meshes;  // These three have an entry for each stage.
  std::vector<Interval> links;
  std::vector<StageTimes> times;
  std::vector<PassEvent> events;
  double predicted_seconds = 0;
};

// `splittable` says why the batch cannot be split, if it cannot.
absl::StatusOr<Pipeline> ChoosePipeline(const ChainCosts& costs, int64_t batch,
                                        const absl::Status& splittable, const VirtualMesh& mesh,
                                        const Parallelism& given);

}  // namespace pipeshard
