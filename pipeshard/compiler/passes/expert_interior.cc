#include "pipeshard/compiler/passes/expert_interior.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// A value with a row for each slot.
struct SlotRows {
  int choices = -1;  // The value that names each slot's expert.
  int64_t experts = 0;
  bool has_zeros = false;  // In the rows of others' slots.
};

// How many leading axes count the slots, if some do.
std::optional<int> SlotAxes(const Shape& shape, int64_t slots) {
  int64_t count = 1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if ((count *= shape[axis]) == slots) return axis + 1;
  }
  return std::nullopt;
}

class InteriorFinder {
 public:
  InteriorFinder(const Module& module, absl::FunctionRef<bool(NodeId)> is_anchored)
      : module_(module), is_barred_(module.node_count()), readers_(module.value_count()) {
    for (const NodeId id : module.node_ids()) {
      is_barred_[id] = !is_anchored(id);
      for (const int operand : module.node(id).operands) readers_[operand].push_back(id);
    }
    for (const OutputEntry& output : module.tables().outputs)
      is_barred_[module.value(output.value).node] = true;
  }

  ExpertInterior Find() && {
    for (bool changes = true; changes;) {
      Spread();
      changes = BarLeaks();
    }
    ExpertInterior interior(module_);
    for (int value = 0; value < module_.value_count(); ++value) {
      interior.values[value] = rows_[value].has_value();
      if (rows_[value] && module_.producer(value).As<Routing>() == nullptr)
        interior.nodes[module_.value(value).node] = true;
    }
    return interior;
  }

 private:
  const Shape& ShapeOf(int value) const { return module_.value(value).type.shape; }

  void Spread() {
    rows_.assign(module_.value_count(), std::nullopt);
    for (const NodeId id : module_.node_ids()) {
      const Node& node = module_.node(id);
      if (is_barred_[id]) continue;
      rows_[node.results[0]] = node.As<Routing>() != nullptr ? RowsOfProduct(node) : RowsOf(node);
    }
  }

  std::optional<SlotRows> RowsOfProduct(const Node& node) const {
    const int64_t experts = ShapeOf(node.operands[1])[0];
    if (node.As<Routing>()->gives_matrices || experts < 2 ||
        ShapeOf(node.results[0])[1] != ShapeOf(node.operands[2])[1]) {
      return std::nullopt;
    }
    return SlotRows{node.operands[2], experts, /*has_zeros=*/true};
  }

  std::optional<SlotRows> RowsOf(const Node& node) const {
    std::optional<SlotRows> rows;
    for (const int operand : node.operands) {
      const std::optional<SlotRows>& own = rows_[operand];
      if (!own) continue;
      if ((rows && (rows->choices != own->choices || rows->experts != own->experts)) ||
          !KeepsRows(node, operand, NumElements(ShapeOf(own->choices)))) {
        return std::nullopt;
      }
      rows = own;
    }
    if (rows) rows->has_zeros = KeepsZeros(node);
    return rows;
  }

  bool KeepsRows(const Node& node, int operand, int64_t slots) const {
    const Shape& from = ShapeOf(operand);
    const Shape& to = ShapeOf(node.results[0]);
    const std::optional<int> axes = SlotAxes(to, slots);
    if (!axes || node.As<Reshaping>() != nullptr) return axes.has_value();
    const auto* reduction = node.As<Reduction>();
    const bool is_local = node.As<Slicing>() != nullptr || node.As<Concatenation>() != nullptr ||
                          node.As<Broadcasting>() != nullptr || StaysFinite(node) ||
                          (reduction != nullptr && reduction->kind == proto::Reduce::SUM);
    return is_local && from.size() == to.size() &&
           std::equal(to.begin(), to.begin() + *axes, from.begin());
  }

  std::optional<double> NumberOf(int value) const {
    while (module_.producer(value).As<Broadcasting>() != nullptr)
      value = module_.producer(value).operands[0];
    const auto* constant = module_.producer(value).As<ConstantSource>();
    if (constant == nullptr || constant->array.size() != 1) return std::nullopt;
    return constant->array[0];
  }

  // For a pointwise op, on rows that began as zeros.
  bool StaysFinite(const Node& node) const {
    const auto* pointwise = node.As<PointwiseFunction>();
    if (pointwise == nullptr) return false;
    switch (pointwise->function) {
      case proto::FN_LOG:
      case proto::FN_LOG1P:
      case proto::FN_SQRT:
      case proto::FN_REMAINDER:
        return false;
      case proto::FN_DIV:
        return !rows_[node.operands[1]];
      case proto::FN_POW: {
        const double exponent = NumberOf(node.operands[1]).value_or(-1);
        return exponent >= 0 && exponent == std::floor(exponent);
      }
      default:
        return true;
    }
  }

  bool KeepsZeros(const Node& node) const {
    const auto is_zero = [&](int value) {
      return rows_[value] ? rows_[value]->has_zeros : NumberOf(value) == 0;
    };
    const auto* pointwise = node.As<PointwiseFunction>();
    if (!IsFloat(module_.value(node.results[0]).type.dtype)) return false;
    switch (pointwise == nullptr ? proto::FN_ADD : pointwise->function) {
      case proto::FN_MUL:
        return std::ranges::any_of(node.operands, is_zero);
      case proto::FN_DIV:
        return is_zero(node.operands[0]);
      case proto::FN_SELECT:
        return is_zero(node.operands[1]) && is_zero(node.operands[2]);
      case proto::FN_ADD:
      case proto::FN_SUB:
      case proto::FN_NEG:
      case proto::FN_CAST:
      case proto::FN_ROUND_TO_FLOAT16:
      case proto::FN_ROUND_TO_BFLOAT16:
        return std::ranges::all_of(node.operands, is_zero);
      default:
        return false;
    }
  }

  // Whether the op is routed as the rows are, and so reads only its own.
  bool ReadsOwnRows(const Node& node, int value, const SlotRows& rows) const {
    const auto* routing = node.As<Routing>();
    if (routing == nullptr || node.operands[2] != rows.choices) return false;
    const int matrices = routing->gives_matrices ? node.results[0] : node.operands[1];
    return value != matrices && ShapeOf(matrices)[0] == rows.experts &&
           ShapeOf(value)[1] == ShapeOf(rows.choices)[1];
  }

  // A forward value may not leave, since its gradient would come back whole. One with zeros that
  // nothing inside reads had better be summed before its op, unless that shrinks it or cannot be.
  bool BarLeaks() {
    bool has_barred = false;
    for (int value = module_.value_count() - 1; value >= 0; --value) {
      const std::optional<SlotRows> rows = rows_[value];
      if (!rows) continue;
      const Node& node = module_.producer(value);
      bool leaks = false;
      bool is_read_inside = false;
      for (const NodeId id : readers_[value]) {
        const Node& reader = module_.node(id);
        const bool is_routed = reader.As<Routing>() != nullptr;
        const bool is_inside =
            is_routed ? ReadsOwnRows(reader, value, *rows) : rows_[reader.results[0]].has_value();
        is_read_inside |= is_inside;
        leaks |=
            !is_inside && (!rows->has_zeros || is_routed || reader.origin.role == Role::kForward);
      }
      if (!leaks && (is_read_inside || IsWorthALastStep(node))) continue;
      is_barred_[module_.value(value).node] = has_barred = true;
      rows_[value].reset();
    }
    return has_barred;
  }

  bool IsWorthALastStep(const Node& node) const {
    const auto is_unsummable = [&](int value) { return rows_[value] && !rows_[value]->has_zeros; };
    return node.As<Routing>() == nullptr &&
           (node.As<Reduction>() != nullptr || std::ranges::any_of(node.operands, is_unsummable));
  }

  const Module& module_;
  ByNode<bool> is_barred_;
  std::vector<std::vector<NodeId>> readers_;   // By value,
  std::vector<std::optional<SlotRows>> rows_;  // as this is.
};

}  // namespace

ExpertInterior FindExpertInterior(const Module& module,
                                  absl::FunctionRef<bool(NodeId)> is_anchored) {
  for (const NodeId id : module.node_ids()) {
    if (module.node(id).As<Routing>() != nullptr) return InteriorFinder(module, is_anchored).Find();
  }
  return ExpertInterior(module);
}

}  // namespace pipeshard
