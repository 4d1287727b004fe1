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

// The next change of `from` on the way to `to`, along axes that agree at both ends.
ReshardStep StepAlong(proto::MeshAxes axes, MeshLayout from, const MeshLayout& to) {
  const int first = axes == proto::COLUMN_AXIS ? 1 : 0;
  const auto* partial = std::get_if<Partial>(&from[first]);
  const DimFactor* target = FactorOf(to[first]);
  Resharding change = {.axes = axes};
  AxisLayout after = Replicated{};
  if (const DimFactor* source = FactorOf(from[first])) {
    change = {Kind::kAllGather, axes, *source};
  } else if (target != nullptr && (partial == nullptr || partial->kind == Partial::Kind::kSum)) {
    change = {partial == nullptr ? Kind::kTakeTile : Kind::kReduceScatter, axes, *target};
    after = to[first];
  } else {
    change.takes_max = partial->kind != Partial::Kind::kSum;
  }
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if ((axes & OnlyAxis(axis)) != 0) from[axis] = after;
  }
  return {change, from};
}

// Where both axes split one factor, the columns divide the rows' tiles. So the row axis must get
// its split first, and lose it last.
bool CanSplitNow(int axis, const MeshLayout& from, const MeshLayout& to) {
  const DimFactor* wanted = FactorOf(to[axis]);
  const DimFactor* other = FactorOf(from[1 - axis]);
  if (axis == 1 && to[0] == to[1]) return from[0] == to[0];
  return other == nullptr || AreDisjoint(*wanted, *other);
}

proto::MeshAxes NextAxes(const MeshLayout& from, const MeshLayout& to) {
  if (from[0] == from[1] && to[0] == to[1]) return proto::BOTH_AXES;
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (FactorOf(from[axis]) == nullptr && FactorOf(to[axis]) != nullptr &&
        CanSplitNow(axis, from, to)) {
      return OnlyAxis(axis);
    }
  }
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (IsPartial(from[axis]) && to[axis] == AxisLayout()) return OnlyAxis(axis);
  }
  const bool is_in_the_way = from[0] != to[0] && (from[0] == from[1] || to[0] == to[1]);
  return FactorOf(from[1]) != nullptr && (from[1] != to[1] || is_in_the_way) ? proto::COLUMN_AXIS
                                                                             : proto::ROW_AXIS;
}

MeshLayout LayoutOf(const FactorRule& rule, const FactorRule::Dims& dims, const Strategy& strategy,
                    bool is_result) {
  MeshLayout layout;
  for (int axis = 0; axis < kMeshAxes; ++axis) {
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

int GroupSize(const MeshShape& shape, int axes) {
  return ((axes & proto::ROW_AXIS) != 0 ? shape.rows : 1) *
         ((axes & proto::COLUMN_AXIS) != 0 ? shape.columns : 1);
}

const DimFactor* FactorOf(const AxisLayout& layout) {
  const auto* split = std::get_if<Split>(&layout);
  return split == nullptr ? nullptr : &split->factor;
}

MeshLayout MeshLayoutOf(const Layout& layout) { return {layout.axis(1), layout.axis(2)}; }

MeshLayout MeshLayoutOf(const proto::Location& location) {
  MeshLayout layout;
  for (const proto::Location::Factor& factor : location.factors()) {
    for (int axis = 0; axis < kMeshAxes; ++axis) {
      if ((factor.tiles().axes() & OnlyAxis(axis)) == 0) continue;
      layout[axis] = Split{{factor.dim(), factor.tiles().size(), factor.inner()}};
    }
  }
  return layout;
}

const proto::Location* LocationOn(const proto::State& state, MeshId mesh) {
  const auto found = std::ranges::find(state.locations(), mesh.value(), &proto::Location::mesh);
  return found == state.locations().end() ? nullptr : &*found;
}

bool AreCoherent(absl::Span<const AxisLayout> layouts) {
  for (size_t i = 0; i < layouts.size(); ++i) {
    for (size_t k = 0; k < i; ++k) {
      const DimFactor* a = FactorOf(layouts[i]);
      const DimFactor* b = FactorOf(layouts[k]);
      if (a != nullptr && b != nullptr && *a != *b && !AreDisjoint(*a, *b)) return false;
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
  for (int axis = 0; axis < kMeshAxes; ++axis) {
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

MeshLayout Spread(const ValueInfo& value, MeshLayout layout, const MeshShape& mesh) {
  const Shape& shape = value.type.shape;
  if (NumElements(shape) == 0 ||
      std::ranges::count_if(shape, [](int64_t n) { return n > 1; }) < 2) {
    return layout;
  }
  int axes = 0;
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (layout[axis] == AxisLayout() && GroupSize(mesh, OnlyAxis(axis)) > 1) axes |= OnlyAxis(axis);
  }
  std::vector<DimFactor> free = FreeFactors(shape, WithMesh(value.layout, layout));
  const AxisLayout time = value.layout.axis(0);
  // The columns can also divide the rows' tiles, and either axis a microbatch's rows.
  if (free.empty() && axes == proto::COLUMN_AXIS && FactorOf(layout[0]) != nullptr)
    free = {*FactorOf(layout[0])};
  if (free.empty() && FactorOf(time) != nullptr && layout[1] != time) free = {*FactorOf(time)};
  if (axes == 0 || free.empty()) return layout;
  // The outermost factor keeps tiles contiguous, so it wins unless it splits far less evenly.
  const int64_t parts = GroupSize(mesh, axes);
  auto chosen = std::ranges::find_if(free, [&](const DimFactor& factor) {
    return factor.size % parts == 0 || factor.size >= 8 * parts;
  });
  if (chosen == free.end()) chosen = std::ranges::max_element(free, {}, &DimFactor::size);
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if ((axes & OnlyAxis(axis)) != 0) layout[axis] = Split{*chosen};
  }
  return layout;
}

std::optional<std::vector<ReshardStep>> ReshardPath(MeshLayout from, const MeshLayout& to) {
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (IsPartial(to[axis]) && to[axis] != from[axis]) return std::nullopt;
  }
  std::vector<ReshardStep> steps;
  while (from != to) from = steps.emplace_back(StepAlong(NextAxes(from, to), from, to)).after;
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
    return AreCoherent({module.value(value).layout.axis(0), layout[0], layout[1]});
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
