// Groups what a mesh exchanges once a step into buckets, which travel beside its passes. Sums leave
// as soon as the last microbatch has completed them. Weights all leave before the first begins.
#pragma once

#include <vector>

#include "pipeshard/compiler/lowering/device_tile.h"
#include "pipeshard/compiler/partition/mesh_step.h"

namespace pipeshard {

struct Bucket {
  enum class Kind { kSums, kAmax, kWeights, kAmaxOfWeights };

  bool has_amax() const { return kind == Kind::kAmax || kind == Kind::kAmaxOfWeights; }
  bool leaves_first() const { return kind == Kind::kWeights || kind == Kind::kAmaxOfWeights; }

  Kind kind = Kind::kSums;
  // The row task that adds to it last or needs it first, and how many of its nodes have then run.
  // Neither is there for the amax values of weights.
  int task = -1;
  int nodes = 0;
  std::vector<const Accumulator*> accumulators;  // Those with the same axes are neighbours.
  std::vector<const WeightGather*> gathers;
};

// In the order of their tasks and nodes. `order` is the mesh's schedule. Accumulators that need no
// collective are left out, and so are the amax values of a mesh with one device.
std::vector<Bucket> FillBuckets(const MeshStep& step, const std::vector<Pass>& order,
                                const DeviceTile& fullest, int devices);

}  // namespace pipeshard
