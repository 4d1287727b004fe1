#include "pipeshard/compiler/sharding/mesh_layout.h"

#include <algorithm>

namespace pipeshard {
namespace {

using Kind = Resharding::Kind;

bool AreDisjoint(const DimFactor& a, const DimFactor& b) {
  return a.dim != b.dim || a.inner % (b.inner * b.size) == 0 || b.inner % (a.inner * a.size) == 0;
}

// The factors that are left between the split ones, outermost first.
std::vector<DimFactor> FreeFactors(const Shape& shape, const Layout& layout) {
  std::vector<DimFactor> free;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    std::vector<DimFactor> taken = {{dim, 1, 1}};
    std::ranges::copy_if(layout.SplitFactors(), std::back_inserter(taken),
                         [&](const DimFactor& factor) { return factor.dim == dim; });
    std::ranges::sort(taken, std::greater(), [](const DimFactor& f) { return f.inner * f.size; });
    int64_t left = shape[dim];
    for (const DimFactor& factor : taken) {
      const int64_t inner = factor.inner * factor.size;
      if (left > inner) free.push_back({dim, left / inner, inner});
      left = factor.inner;
    }
  }
  return free;
}

// Where several axes split one factor, each divides the tiles of those before it. So they must get
// their splits from the outside in, and lose them from the inside out.
class PathFinder {
 public:
  PathFinder(const MeshLayout& from, const MeshLayout& to) : from_(from), to_(to) {}

  ReshardStep Next() const {
    for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
      if (FactorOf(from_[axis]) == nullptr && CanSplit(axis, from_)) return Shrink(axis);
    }
    for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
      if (IsPartial(from_[axis]) && to_[axis] == AxisLayout())
        return Complete(AxesWith(from_, from_[axis]) & AxesWith(to_, AxisLayout()));
    }
    const MeshAxes astray = AxesAstray();
    for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
      if (HasAxis(astray, axis) && CanExchange(axis)) {
        return {{.kind = Kind::kAllToAll,
                 .axes = OnlyAxis(axis),
                 .factor = *FactorOf(to_[axis]),
                 .gathered = *FactorOf(from_[axis])},
                With(from_, OnlyAxis(axis), to_[axis])};
      }
    }
    const AxisLayout& innermost = from_[InnermostAxis(astray)];
    const MeshAxes axes = astray & AxesWith(from_, innermost);
    return {{Kind::kAllGather, axes, *FactorOf(innermost)}, With(from_, axes, Replicated{})};
  }

 private:
  static MeshAxes UpTo(int axis) { return 2 * OnlyAxis(axis) - 1; }

  // Whether the axis can take its final split next, in a layout in which it has none.
  bool CanSplit(int axis, const MeshLayout& now) const {
    const AxisLayout& wanted = to_[axis];
    return FactorOf(wanted) != nullptr && AreCoherent({wanted}, now) &&
           (AxesWith(now, wanted) | OnlyAxis(axis)) == (AxesWith(to_, wanted) & UpTo(axis));
  }

  bool CanExchange(int axis) const {
    return axis == InnermostAxis(AxesWith(from_, from_[axis])) && from_[axis] != to_[axis] &&
           AreCoherent({from_[axis]}, {to_[axis]}) &&
           CanSplit(axis, With(from_, OnlyAxis(axis), Replicated{}));
  }

  // The axes whose splits cannot stay.
  MeshAxes AxesAstray() const {
    MeshAxes axes = 0;
    for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
      if (FactorOf(from_[axis]) == nullptr) continue;
      const MeshAxes changed = AxesWith(from_, from_[axis]) ^ AxesWith(to_, from_[axis]);
      if ((changed & UpTo(axis)) != 0) axes |= OnlyAxis(axis);
    }
    return axes;
  }

  ReshardStep Complete(MeshAxes axes) const {
    const bool is_sum = from_[OutermostAxis(axes)] == AxisLayout(Partial{});
    return {{.axes = axes, .takes_max = !is_sum}, With(from_, axes, Replicated{})};
  }

  // Together with the next axes that make the same change.
  ReshardStep Shrink(int first) const {
    MeshAxes axes = 0;
    for (int axis = first; axis < kMaxMeshAxes; ++axis) {
      if (to_[axis] != to_[first]) continue;
      if (from_[axis] != from_[first]) break;
      axes |= OnlyAxis(axis);
    }
    const bool is_partial = IsPartial(from_[first]);
    if (is_partial && from_[first] != AxisLayout(Partial{})) return Complete(axes);
    return {{is_partial ? Kind::kReduceScatter : Kind::kTakeTile, axes, *FactorOf(to_[first])},
            With(from_, axes, to_[first])};
  }

  const MeshLayout& from_;
  const MeshLayout& to_;
};

MeshLayout LayoutOf(const FactorRule& rule, const FactorRule::Dims& dims, const Strategy& strategy,
                    bool is_result) {
  MeshLayout layout;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    const auto& [part, passes_sums] = strategy[axis];
    if (passes_sums) layout[axis] = Partial{};
    if (!part) continue;
    if (const std::optional<DimFactor> place = rule.PlaceOf(dims, *part)) {
      layout[axis] = Split{*place};
    } else if (is_result) {
      layout[axis] = Partial{rule.factors[part->factor].reduction};
    }
  }
  return layout;
}

}  // namespace

MeshLayout With(MeshLayout layout, MeshAxes axes, const AxisLayout& along_them) {
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (HasAxis(axes, axis)) layout[axis] = along_them;
  }
  return layout;
}

MeshLayout MeshLayoutOf(const Layout& layout) {
  MeshLayout mesh;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) mesh[axis] = layout.axis(1 + axis);
  return mesh;
}

Layout WithMesh(const Layout& layout, const MeshLayout& mesh) {
  const MeshAxes used = kAllAxes ^ AxesWith(mesh, Replicated{});
  std::vector<AxisLayout> axes(used == 0 ? 1 : 2 + InnermostAxis(used));
  axes[0] = layout.axis(0);
  std::copy_n(mesh.begin(), axes.size() - 1, axes.begin() + 1);
  return Layout(std::move(axes));
}

MeshLayout MeshLayoutOf(const proto::Location& location) {
  MeshLayout layout;
  for (const proto::Location::Factor& factor : location.factors()) {
    layout = With(layout, factor.tiles().axes(),
                  Split{{factor.dim(), factor.tiles().size(), factor.inner()}});
  }
  return layout;
}

const proto::Location* LocationOn(const proto::State& state, MeshId mesh) {
  const auto found = std::ranges::find(state.locations(), mesh.value(), &proto::Location::mesh);
  return found == state.locations().end() ? nullptr : &*found;
}

bool AreCoherent(absl::Span<const AxisLayout> a, absl::Span<const AxisLayout> b) {
  for (const AxisLayout& of_a : a) {
    const DimFactor* one = FactorOf(of_a);
    if (one == nullptr) continue;
    for (const AxisLayout& of_b : b) {
      const DimFactor* other = FactorOf(of_b);
      if (other != nullptr && *one != *other && !AreDisjoint(*one, *other)) return false;
    }
  }
  return true;
}

MeshLayout Completed(MeshLayout layout) {
  std::ranges::replace_if(layout, IsPartial, Replicated{});
  return layout;
}

MeshLayout ForShape(const MeshLayout& layout, const Shape& from, const Shape& to) {
  MeshLayout result = layout;
  const Shape strides = DenseStrides(to);
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    const DimFactor* factor = FactorOf(layout[axis]);
    if (factor == nullptr) continue;
    result[axis] = Replicated{};
    const int64_t inner = factor->inner * DenseStrides(from)[factor->dim];
    for (int dim = 0; dim < std::ssize(to) && NumElements(to) > 0; ++dim) {
      if (inner % strides[dim] == 0 && (to[dim] * strides[dim]) % (inner * factor->size) == 0) {
        result[axis] = Split{{dim, factor->size, inner / strides[dim]}};
      }
    }
  }
  return result;
}

MeshLayout Spread(const ValueInfo& value, MeshLayout layout, const AxisSizes& mesh) {
  const Shape& shape = value.type.shape;
  if (NumElements(shape) == 0 ||
      std::ranges::count_if(shape, [](int64_t n) { return n > 1; }) < 2) {
    return layout;
  }
  const MeshAxes axes = AxesWith(layout, Replicated{}) & WideAxes(mesh);
  if (axes == 0) return layout;
  std::vector<DimFactor> free = FreeFactors(shape, WithMesh(value.layout, layout));
  // The axes can also divide the tiles of those before them, and a microbatch's rows.
  for (const AxisLayout& outer : {layout[0], value.layout.axis(0)}) {
    const bool is_outer = AxesWith(layout, outer) < OnlyAxis(OutermostAxis(axes));
    if (free.empty() && FactorOf(outer) != nullptr && is_outer) free = {*FactorOf(outer)};
  }
  if (free.empty()) return layout;
  // The outermost factor keeps tiles contiguous, so it wins unless it splits far less evenly.
  const int64_t parts = GroupSize(mesh, axes);
  auto chosen = std::ranges::find_if(free, [&](const DimFactor& factor) {
    return factor.size % parts == 0 || factor.size >= 8 * parts;
  });
  if (chosen == free.end()) chosen = std::ranges::max_element(free, {}, &DimFactor::size);
  return With(layout, axes, Split{*chosen});
}

std::optional<std::vector<ReshardStep>> ReshardPath(MeshLayout from, const MeshLayout& to) {
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (IsPartial(to[axis]) && to[axis] != from[axis]) return std::nullopt;
  }
  std::vector<ReshardStep> steps;
  while (from != to) from = steps.emplace_back(PathFinder(from, to).Next()).after;
  return steps;
}

MeshLayout OperandLayout(const FactorRule& rule, const Strategy& strategy, int operand) {
  return LayoutOf(rule, rule.operands[operand], strategy, /*is_result=*/false);
}

MeshLayout ResultLayout(const FactorRule& rule, const Strategy& strategy, int result) {
  return LayoutOf(rule, rule.results[result], strategy, /*is_result=*/true);
}

bool Suits(const Module& module, const Node& node, const FactorRule& rule,
           const Strategy& strategy) {
  const auto is_coherent = [&](int value, const MeshLayout& layout) {
    return AreCoherent({module.value(value).layout.axis(0)}, layout) && AreCoherent(layout, layout);
  };
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    if (!is_coherent(node.operands[i], OperandLayout(rule, strategy, i))) return false;
  }
  for (int i = 0; i < std::ssize(node.results); ++i) {
    if (!is_coherent(node.results[i], ResultLayout(rule, strategy, i))) return false;
  }
  return true;
}

}  // namespace pipeshard
