// What it takes to pass values between the stages of a pipeline.
#pragma once

#include <vector>

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/compiler/search/stage_costs.h"

namespace pipeshard {

CutLink LinkBetween(const VirtualMesh& a, const VirtualMesh& b);

// The values that cross each place of a chain.
class PlaceCrossings {
 public:
  PlaceCrossings(const Module& module, const Chain& chain);

  // A value goes to each later stage that reads it. This is how often the average byte crosses the
  // cut before that stage.
  double CopiesInto(int stage, const std::vector<int>& cuts) const;

 private:
  struct Crossing {
    double bytes = 0;
    std::vector<int> readers;  // The place at or before each, in order.
  };

  std::vector<Crossing> crossings_;
  std::vector<std::vector<int>> of_place_;
};

// Transfers that share a host's link slow each other down, the more the busier it is.
struct SharedLinks {
  std::vector<StageTimes> times;
  double busy_seconds = 0;  // Of the busiest link, for one microbatch.
};
SharedLinks ShareLinks(const Pipeline& pipeline);

}  // namespace pipeshard
