#include "pipeshard/compiler/passes/liveness/live_sets.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/ops/custom_gradient.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/liveness/seen_keys.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

class LivenessAnalysis {
 public:
  LivenessAnalysis(Module& module, int64_t batch)
      : module_(module),
        batch_(batch),
        from_data_(DependsOnData(module)),
        from_weights_(DependsOnWeights(module)),
        from_settings_(Descendants(module,
                                   [&](const Node& node) {
                                     return node.As<InputSource>() != nullptr &&
                                            !IsData(module, node);
                                   })),
        sets_(module.value_count()) {}

  std::vector<LiveSet> Run() && {
    for (const OutputEntry& output : module_.tables().outputs) Need(output.value, LiveSet::All());
    for (const StateEntry& state : module_.tables().state) {
      if (state.updated >= 0) Need(state.updated, LiveSet::All());
    }
    for (NodeId id = module_.last_node(); id.valid(); --id) {
      const Node& node = module_.node(id);
      for (int result = 0; result < std::ssize(node.results); ++result) {
        if (!sets_[node.results[result]].is_empty()) Visit(node, result);
      }
    }
    return std::move(sets_);
  }

 private:
  bool IsActivation(int value) const { return from_data_[value] && from_weights_[value]; }
  // Dropout's masks are not: they would cost more to draw than they could save.
  bool IsMaskOfBatch(int value) const {
    return from_data_[value] && !from_weights_[value] && !from_settings_[value];
  }
  const Shape& ShapeOf(int value) const { return module_.value(value).type.shape; }

  void Need(int value, const LiveSet& set) {
    if (IsActivation(value)) sets_[value].Add(set);
  }

  void Visit(const Node& node, int result) {
    const LiveSet& live = sets_[node.results[result]];
    if (NeedsExactOperands(node)) {
      for (const int operand : node.operands) Need(operand, LiveSet::All());
    } else if (node.As<Reshaping>() != nullptr) {
      Need(node.operands[0], live.In(ShapeOf(node.operands[0])));
    } else if (const auto* attending = node.As<Attending>()) {
      VisitAttention(node, *attending, result);
    } else if (const std::optional<LiveSet> sliced = BeforeSlice(node, live)) {
      Need(node.operands[0], *sliced);
    } else if (PicksTokens(node)) {
      Need(node.operands[0], Picked(node));
    } else {
      VisitByFactors(node, result);
    }
  }

  void VisitByFactors(const Node& node, int result) {
    const LiveSet& live = sets_[node.results[result]];
    const OpTypes types = module_.TypesOf(node);
    std::optional<FactorRule> rule;
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (!IsActivation(node.operands[i])) continue;
      const LiveSet read = live.is_all() ? WhereRead(node, i) : live;
      if (!read.is_all() && !rule) rule = node.op->Factors(types);
      Need(node.operands[i], read.is_all() ? read : read.InOperand(*rule, types, result, i));
    }
  }

  // With any other number in an operand, an index might be out of range, a result not finite, or a
  // gradient not zero.
  bool NeedsExactOperands(const Node& node) {
    if (const auto* norm = node.As<Normalization>()) return !(norm->epsilon > 0);
    if (node.As<PointwiseFunction>() == nullptr) return node.As<CustomGradient>() != nullptr;
    const auto is_infinite = [&](int value) {
      return !std::isfinite(ScalarOf(module_.Handle(value)).value_or(0));
    };
    const bool chooses_freely = IsFunction(module_.Handle(node.results[0]), proto::FN_SELECT) &&
                                IsActivation(node.operands[0]);
    return module_.value(node.results[0]).type.dtype == DType::kInt64 ||
           (chooses_freely && std::ranges::any_of(node.operands, is_infinite));
  }

  // The elements of the result that depend on the operand.
  LiveSet WhereRead(const Node& node, int operand) {
    const Value mask = MaskOver(node, operand);
    // A batch seldom has rows that are left out whole.
    if (!mask.valid() || NumElements(WithoutBroadcast(mask).shape()) <= batch_)
      return LiveSet::All();
    return LiveSet::Where(mask, ShapeOf(node.results[0]));
  }

  Value MaskOver(const Node& node, int operand) {
    const Value result = module_.Handle(node.results[0]);
    const auto mask_at = [&](int index) {
      return IsMaskOfBatch(node.operands[index]) ? OperandOf(result, index) : Value();
    };
    if (node.As<RowStatistic>() != nullptr && node.operands.size() > 1) {
      const Value labels = mask_at(1);
      return labels.valid() ? Not(Equal(labels, ScalarLike(labels, kIgnoredLabel))) : labels;
    }
    if (IsFunction(result, proto::FN_SELECT)) {
      const Value condition = mask_at(0);
      return condition.valid() && operand == 2 ? Not(condition) : condition;
    }
    if (!IsFunction(result, proto::FN_MUL) &&
        !(IsFunction(result, proto::FN_MIN) && result.dtype() == DType::kBool)) {
      return {};
    }
    const Value factor = mask_at(1 - operand);
    return factor.valid() ? Not(Equal(factor, ScalarLike(factor, 0))) : factor;
  }

  // For a slice of the tokens. Others, of the batch or of features, leave a product nothing to
  // skip.
  std::optional<LiveSet> BeforeSlice(const Node& node, const LiveSet& live) {
    const auto* slicing = node.As<Slicing>();
    const Shape& shape = ShapeOf(node.results[0]);
    if (slicing == nullptr || slicing->axis == 0 || NumElements(shape) == 0) return std::nullopt;
    const auto [axis, begin, whole] = *slicing;
    const bool is_of_tokens = live.is_all() || shape[axis] == 1 ? axis + 1 < std::ssize(shape)
                                                                : live.VariesAlong(shape, axis);
    if (!is_of_tokens) return std::nullopt;
    const int rank = static_cast<int>(shape.size());
    const Value kept =
        live.is_all() ? WithRank(Scalar(module_, DType::kBool, 1), rank) : live.Mask(shape);
    Shape along = kept.shape();
    along[axis] = shape[axis];
    return LiveSet::Where(Pad(Broadcast(kept, along), axis, begin, whole - begin - shape[axis]),
                          ShapeOf(node.operands[0]));
  }

  // As a classifier picks each row's last real token. With more groups than rows, a lookup is among
  // a token's features.
  bool PicksTokens(const Node& node) const {
    if (node.As<Gathering>() == nullptr || !IsMaskOfBatch(node.operands[1])) return false;
    const Shape& table = ShapeOf(node.operands[0]);
    return IsActivation(node.operands[0]) && table[0] <= batch_ && table[1] > 1 &&
           table[0] == ShapeOf(node.operands[1])[0] && NumElements(ShapeOf(node.results[0])) > 0;
  }

  // An index out of range is left for the lookup itself to report.
  LiveSet Picked(const Node& gather) {
    const Shape& table = ShapeOf(gather.operands[0]);
    const Value given = module_.Handle(gather.operands[1]);
    const Value zero = ScalarLike(given, 0);
    const auto size = static_cast<double>(table[1]);
    const Value places =
        Clamp(Select(Less(given, zero), given + size, given), zero, ScalarLike(given, size - 1));
    return LiveSet::Where(IsPositive(CountPlaces(places, table[1])), table);
  }

  void VisitAttention(const Node& node, const Attending& attending, int result) {
    const LiveSet queries = sets_[node.results[result]].InRowsOf(ShapeOf(node.results[result]),
                                                                 ShapeOf(node.operands[0]));
    Need(node.operands[0], queries);
    const auto extras = absl::MakeConstSpan(node.operands).subspan(Attending::kFirstExtra);
    for (const int extra : extras) Need(extra, LiveSet::All());
    const auto mask = extras.first(attending.has_bias ? 1 : attending.mask_inputs);
    // Without a mask of its own a batch has no padding, and causality alone would spare next to
    // nothing.
    const bool has_padding =
        std::ranges::any_of(mask, [&](int value) -> bool { return from_data_[value]; }) &&
        std::ranges::none_of(mask, [&](int value) -> bool { return from_weights_[value]; });
    const Value seen =
        has_padding ? seen_keys_.Find(AttentionParts::Of(attending, module_.Handles(node.operands)),
                                      queries)
                    : Value();
    for (const int keys : {node.operands[1], node.operands[2]})
      Need(keys, seen.valid() ? LiveSet::Where(seen, ShapeOf(keys)) : LiveSet::All());
  }

  Module& module_;
  const int64_t batch_;
  const std::vector<bool> from_data_;
  const std::vector<bool> from_weights_;
  const std::vector<bool> from_settings_;
  std::vector<LiveSet> sets_;
  SeenKeys seen_keys_;
};

}  // namespace

std::vector<LiveSet> FindLiveSets(Module& forward, int64_t batch) {
  return LivenessAnalysis(forward, batch).Run();
}

bool CanLeaveFiniteNumbers(const Node& node, int operand) {
  const auto* pointwise = node.As<PointwiseFunction>();
  if (pointwise == nullptr) return false;
  switch (pointwise->function) {
    case proto::FN_DIV:
    case proto::FN_REMAINDER:
      return operand == 1;
    case proto::FN_SQRT:
    case proto::FN_EXP:
    case proto::FN_EXPM1:
    case proto::FN_LOG:
    case proto::FN_LOG1P:
    case proto::FN_POW:
    case proto::FN_ROUND_TO_FLOAT16:
      return true;
    default:
      return false;
  }
}

}  // namespace pipeshard
