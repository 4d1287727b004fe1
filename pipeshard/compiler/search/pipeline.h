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

struct Pipeline {
  // "2 stages on 2x4, 2x4; 64 microbatches; 1f1b; zero1; 3 of 48 layers recomputed".
  std::string Describe(const Chain& chain) const;
  int StageOf(int link) const;

  int64_t batch = 1;
  PipelineShape shape;
  ByMesh<MeshChoice> meshes;
  std::vector<StageChoice> stages;
  std::vector<StageTimes> times;
  double estimated_seconds = 0;
};

// Of the chain's layers, those that begin in a run of links or hold its first one.
Interval LayersOf(const Chain& chain, Interval links);

const char* NameOf(StateSharding state);

}  // namespace pipeshard
