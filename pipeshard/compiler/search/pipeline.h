// One whole way to run a step: meshes, stages, microbatches, schedule and shardings.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/compiler/search/schedule.h"
#include "pipeshard/compiler/sharding/search.h"

namespace pipeshard {

struct MeshChoice {
  VirtualMesh devices;
  const ShardedChain* sharding = nullptr;
  double estimated_bytes = 0;

  const MeshSetting& setting() const { return sharding->setting; }
};

struct StageChoice {
  Interval links;
  int64_t recomputed_end = 0;  // The links before it are computed again for the backward pass.
};

// Where a step's time goes, on the average device that takes part.
struct StepTimes {
  double seconds() const { return compute + collectives + idle; }

  double compute = 0;
  double collectives = 0;
  double idle = 0;
};

struct Pipeline {
  // "2 stages on 2 meshes of data 2 x tensor 4 with zero1; 64 microbatches; 1f1b; 3 of 48 layers
  // recomputed".
  std::string Describe(const Chain& chain) const;
  int StageOf(int link) const;
  int64_t RecomputedBlocks(const Chain& chain) const;
  int CountDevices() const;

  int64_t batch = 1;
  PipelineShape shape;
  ByMesh<MeshChoice> meshes;
  std::vector<StageChoice> stages;
  std::vector<StageTimes> times;
  double estimated_seconds = 0;
  StepTimes estimated_times;
};

// Of the chain's blocks, those that a run of links has any part of.
Interval BlocksOf(const Chain& chain, Interval links);

const char* NameOf(StateSharding state);

}  // namespace pipeshard
