// Groups a mesh's accumulators into buckets, each of which is summed over its devices as one batch
// as soon as the last microbatch has completed it.
#pragma once

#include <vector>

#include "pipeshard/compiler/lowering/device_tile.h"
#include "pipeshard/compiler/partition/mesh_step.h"

namespace pipeshard {

struct Bucket {
  int task = 0;                                  // The row task that adds to it last,
  int nodes = 0;                                 // and how many of that task's nodes have then run.
  std::vector<const Accumulator*> accumulators;  // Those with the same axes are neighbours.
  bool has_amax = false;  // Whether they are all of the mesh's amax values, and nothing else.
};

// In the order in which each task completes them. `order` is the mesh's schedule. Accumulators that
// need no collective are left out, and so are the amax values of a mesh with one device.
std::vector<Bucket> FillBuckets(const MeshStep& step, const std::vector<Pass>& order,
                                const DeviceTile& fullest, int devices);

}  // namespace pipeshard
