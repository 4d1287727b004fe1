// Writes an elementwise kernel as CUDA source. Sizes, strides and constants are arguments, so many
// kernels share one source.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/walk.h"

namespace pipeshard::cuda {

inline constexpr int kProgramBlockThreads = 256;

struct ProgramSource {
  // One function. It takes the address of each input and output, the first row, and `numbers`.
  std::string parameters_and_body;
  std::vector<uint64_t> numbers;  // Each in its lowest bytes.
  int64_t items = 0;              // More threads than this would be idle. Fewer take turns.

  // What follows kProgramPrelude to define a kernel of that name.
  std::string Definition(const std::string& name) const;
};

// The kernel's views must not be empty.
ProgramSource WriteProgram(const proto::Kernel& elementwise,
                           int64_t narrow_positions = kNarrowPositions);

// The elementwise kernel that does what a take_tile does at `place`.
proto::Kernel CopyOfTile(const proto::Kernel& take_tile, const MeshPlace& place);

}  // namespace pipeshard::cuda
