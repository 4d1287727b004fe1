// A logical mesh as the search sees it: its axes, and what each may split.
#pragma once

#include <vector>

#include "pipeshard/mesh/axes.h"

namespace pipeshard {

// Each op still takes the cheapest split that the kind allows.
enum class AxisKind {
  kAny,
  kData,     // The batch.
  kContext,  // The sequence, or in attention the heads. Anything in an op without a sequence.
  kExpert,   // The experts, and in an op without them the batch.
  kTensor,   // Anything but the batch and experts, and all matrices of weights.
};

constexpr bool AlwaysSplitsBatch(AxisKind kind) {
  return kind == AxisKind::kData || kind == AxisKind::kExpert;
}

struct Grid {
  int devices() const { return GroupSize(shape); }
  void Add(AxisKind kind, int size) {
    kinds.push_back(kind);
    shape.push_back(size);
  }
  MeshAxes ExpertAxes() const {
    MeshAxes axes = 0;
    for (int axis = 0; axis < std::ssize(kinds); ++axis)
      axes |= kinds[axis] == AxisKind::kExpert ? OnlyAxis(axis) : 0;
    return axes & WideAxes(shape);
  }
  auto operator<=>(const Grid&) const = default;

  AxisSizes shape = {};
  std::vector<AxisKind> kinds = {};
};

}  // namespace pipeshard
