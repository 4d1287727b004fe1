// What takes a device's memory, and when.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "pipeshard/plan/cost/simulate.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard::explain {

// Of a mesh's first device, whose tiles are the largest.
struct MeshMemory {
  enum Use { kWeights, kOptimizer, kGradients, kOther, kTemporary, kActivations, kUses };
  static constexpr std::array<const char*, kUses> kNames = {"weights", "optimizer", "gradients",
                                                            "other",   "temporary", "activations"};

  int64_t peak = 0;
  int64_t snapshot = 0;  // The most that a checkpoint in the background adds, in the host's memory.
  std::array<int64_t, kUses> by_use = {};  // Adds up to `peak`.
  // By proto::Buffer::Kind. Scratch counts as temporary.
  std::array<int64_t, proto::Buffer::Kind_ARRAYSIZE> by_buffer_kind = {};
};

// By mesh.
std::vector<MeshMemory> MemoryOf(const proto::Plan& plan);

// For each of `slices` equal parts of the step, the most bytes of activation buffers that are live
// at once. A buffer lives from its first use for a microbatch to the end of its last.
std::vector<int64_t> LiveActivations(const proto::Plan& plan, const Simulation& simulation,
                                     int mesh, int slices);

}  // namespace pipeshard::explain
