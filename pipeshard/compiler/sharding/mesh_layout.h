// A value's layout over the axes of a logical mesh, and how to get from one to another. Along an
// axis of size 1, or one that the mesh lacks, everything is replicated.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

using MeshLayout = std::array<AxisLayout, kMaxMeshAxes>;

// Null if the layout is not a split.
inline const DimFactor* FactorOf(const AxisLayout& layout) {
  const auto* split = std::get_if<Split>(&layout);
  return split == nullptr ? nullptr : &split->factor;
}
inline bool IsPartial(const AxisLayout& layout) { return std::holds_alternative<Partial>(layout); }

template <typename Holds>
MeshAxes AxesWhere(const MeshLayout& layout, const Holds& holds) {
  MeshAxes axes = 0;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) axes |= holds(layout[axis]) ? OnlyAxis(axis) : 0;
  return axes;
}
inline MeshAxes SplitAxes(const MeshLayout& layout) {
  return AxesWhere(layout, [](const AxisLayout& axis) { return FactorOf(axis) != nullptr; });
}
inline MeshAxes AxesWith(const MeshLayout& layout, const AxisLayout& wanted) {
  return AxesWhere(layout, [&](const AxisLayout& axis) { return axis == wanted; });
}
MeshLayout With(MeshLayout layout, MeshAxes axes, const AxisLayout& along_them);

// The mesh's axes follow time in a value's layout.
MeshLayout MeshLayoutOf(const Layout& layout);
Layout WithMesh(const Layout& layout, const MeshLayout& mesh);

MeshLayout MeshLayoutOf(const proto::Location& location);
// Null unless an earlier plan has put the state on that mesh.
const proto::Location* LocationOn(const proto::State& state, MeshId mesh);

// Whether any split of one and any of the other are of the same factor, or of factors that do not
// overlap.
bool AreCoherent(absl::Span<const AxisLayout> a, absl::Span<const AxisLayout> b);

// With every partial axis replicated.
MeshLayout Completed(MeshLayout layout);
// The same tiles of the same elements under another shape, where its dimensions allow that. An axis
// for which they do not becomes replicated.
MeshLayout ForShape(const MeshLayout& layout, const Shape& from, const Shape& to);
// Splits a matrix, or anything larger, along the axes that replicate it.
MeshLayout Spread(const ValueInfo& value, MeshLayout layout, const AxisSizes& mesh);

struct ReshardStep {
  Resharding change;
  MeshLayout after;
};

// Steps that shrink a value come first, and those that grow it last. There is no path to a partial
// layout from another one.
std::optional<std::vector<ReshardStep>> ReshardPath(MeshLayout from, const MeshLayout& to);

// How an op runs along one axis.
struct AxisStrategy {
  std::optional<FactorRule::Part> part = {};  // Without one, every device does all of the work.
  bool passes_sums = false;  // For a linear op without a part: partial sums go in, and come out.

  auto operator<=>(const AxisStrategy&) const = default;
};

using Strategy = std::array<AxisStrategy, kMaxMeshAxes>;

MeshLayout OperandLayout(const FactorRule& rule, const Strategy& strategy, int operand);
MeshLayout ResultLayout(const FactorRule& rule, const Strategy& strategy, int result);
// Whether the strategy gives each of the node's tensors a coherent layout, time included.
bool Suits(const Module& module, const Node& node, const FactorRule& rule,
           const Strategy& strategy);

}  // namespace pipeshard
