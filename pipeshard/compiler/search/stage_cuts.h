#pragma once

#include <vector>

#include "pipeshard/compiler/search/stage_costs.h"

namespace pipeshard {

// The place at which each stage begins, and then the end, if all have equally many.
std::vector<int> EvenCuts(const StageCosts& costs, int stages);

// The same, but the cuts balance the stages' times, with
// their traffic, and keep each within its memory if any can. There must be a place for each stage.
std::vector<int> CutStages(const StageCosts& costs, const std::vector<StageSlot>& stages);

}  // namespace pipeshard
