// Lowers all tasks of one stage, and lays out the slots that they use.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pipeshard/compiler/lowering/plan_tables.h"
#include "pipeshard/compiler/lowering/storage.h"
#include "pipeshard/compiler/passes/placement.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/search/pipeline.h"

namespace pipeshard {

// A step with every choice made.
struct PlacedStep {
  BatchTile TileOf(int stage, int microbatch, int position) const {
    return {{pipeline.microbatches, pipeline.meshes[stage].size()}, {microbatch, position}};
  }

  const Module& module;
  const Pipeline& pipeline;
  const Placement& placement;
};

// Tasks are indices into the plan's table.
struct StageCode {
  std::vector<Slot> slots;
  std::map<int, int> slot_of_input;     // By entry of the inputs.
  std::map<int, int> slot_of_sums;      // By entry of Placement::sums.
  std::map<int, int> slot_of_crossing;  // By value.
  std::map<int, int64_t> state_offsets;
  std::map<std::string, int64_t> output_offsets;  // In the step slot.
  int64_t scratch_bytes = 0;

  int create_state = 0;
  std::vector<int> once;
  // For each number of rows that occurs. After those of StageContents come the parts of the
  // backward task, each of which completes one of `buckets`.
  std::map<int64_t, std::vector<int>> per_microbatch;
  std::vector<int> buckets;  // Tasks of collectives.
};

StageCode LowerStage(const PlacedStep& step, int stage, PlanTables& tables);

}  // namespace pipeshard
