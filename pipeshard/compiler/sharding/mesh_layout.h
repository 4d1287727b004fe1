// A value's layout over the two axes of a logical mesh, and how to get from one to another. Along
// an axis of size 1, everything is replicated.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

inline constexpr int kMeshAxes = 2;

using MeshLayout = std::array<AxisLayout, kMeshAxes>;

inline proto::MeshAxes OnlyAxis(int axis) {
  return axis == 0 ? proto::ROW_AXIS : proto::COLUMN_AXIS;
}
// The devices in a group along these axes.
int GroupSize(const MeshShape& shape, int axes);

// Null if the layout is not a split.
const DimFactor* FactorOf(const AxisLayout& layout);
inline bool IsPartial(const AxisLayout& layout) { return std::holds_alternative<Partial>(layout); }

inline int AxesWhere(const MeshLayout& layout, bool (*holds)(const AxisLayout&)) {
  return (holds(layout[0]) ? proto::ROW_AXIS : 0) | (holds(layout[1]) ? proto::COLUMN_AXIS : 0);
}
inline int SplitAxes(const MeshLayout& layout) {
  return AxesWhere(layout, [](const AxisLayout& axis) { return FactorOf(axis) != nullptr; });
}

// The mesh's axes follow time in a value's layout.
MeshLayout MeshLayoutOf(const Layout& layout);
inline Layout WithMesh(const Layout& layout, const MeshLayout& mesh) {
  return Layout({layout.axis(0), mesh[0], mesh[1]});
}

MeshLayout MeshLayoutOf(const proto::Location& location);
// Null unless an earlier plan has put the state on that mesh.
const proto::Location* LocationOn(const proto::State& state, MeshId mesh);

// Whether any two splits are of the same factor, or of factors that do not overlap.
bool AreCoherent(absl::Span<const AxisLayout> layouts);

// With every partial axis replicated.
MeshLayout Completed(MeshLayout layout);
// The same tiles of the same elements under another shape, where its dimensions allow that. An axis
// for which they do not becomes replicated.
MeshLayout ForShape(const MeshLayout& layout, const Shape& from, const Shape& to);
// Splits a matrix, or anything larger, along the axes that replicate it.
MeshLayout Spread(const ValueInfo& value, MeshLayout layout, const MeshShape& mesh);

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

using Strategy = std::array<AxisStrategy, kMeshAxes>;

MeshLayout OperandLayout(const FactorRule& rule, const Strategy& strategy, int operand);
MeshLayout ResultLayout(const FactorRule& rule, const Strategy& strategy, int result);
// Whether the strategy gives each of the node's tensors a coherent layout, time included.
bool Suits(const Module& module, const Node& node, const FactorRule& rule,
           const Strategy& strategy);

}  // namespace pipeshard
