// How the threads of an elementwise program walk through its views.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard::cuda {

// Positions below this are computed in 32 bits.
inline constexpr int64_t kNarrowPositions = int64_t{1} << 31;

// The views are numbered: the inputs, the outputs and, if the program uses it, the index.
struct Walk {
  struct Dimension {
    int64_t size = 1;
    std::vector<int64_t> strides;  // Of each view.
  };

  // The kernel's views must not be empty.
  static Walk Of(const proto::Kernel& kernel, int64_t narrow_positions);

  bool IsUniform(int view) const;

  // Innermost first, in the order of the first output's memory. Neighbours that every view
  // crosses evenly are merged. There is at least one.
  std::vector<Dimension> dimensions;
  int lanes = 1;              // A thread takes this many neighbours of the innermost at a time.
  std::vector<bool> is_wide;  // Whether one aligned access reaches those of an input or output.
  bool is_narrow = false;     // Whether 32 bits hold every position.
};

}  // namespace pipeshard::cuda
