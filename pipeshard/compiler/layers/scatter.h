// Writes at indices. Values and gradients are PyTorch's. Of several updates that replace one
// element the last stays, and each gets its gradient.
#pragma once

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

enum class Combining { kReplace, kAdd, kMultiply, kMax, kMin };

struct Scattering {
  int axis = 0;
  Combining combining = Combining::kReplace;
  bool wraps = false;         // Negative indices.
  bool includes_self = true;  // Or else an element that gets updates is made of them alone.
};

// The reverse of GatherElements.
Value ScatterElements(Value x, Value indices, Value updates, const Scattering& options);
// The mean, as the sum divided by the number of terms.
Value ScatterMean(Value x, Value indices, Value updates, Scattering options);
// The reverse of GatherAt. The updates have the shape of what that would give.
Value ScatterAt(Value x, absl::Span<const Value> coordinates, Value updates, int shared,
                Combining combining);

}  // namespace pipeshard
