#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/compiler/search/costs.h"

namespace pipeshard {

struct StageSlot {
  int64_t rows = 1;  // Of one microbatch, on the stage's fullest device.
  Link link = {};    // To the stage before it.
};

// Gives each stage a run of at least one link, so that their times, with the traffic at both ends,
// are as even as they can be. There must be as many links as stages.
std::vector<Interval> CutStages(const ChainCosts& costs, const std::vector<StageSlot>& stages);

}  // namespace pipeshard
