#include "pipeshard/compiler/passes/split_batch.h"

#include <algorithm>
#include <map>

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

AxisLayout LayoutOf(Value value) {
  return Module::Of(value).value(Module::IdOf(value)).layout.axis(0);
}
bool IsPartial(Value value) { return std::holds_alternative<Partial>(LayoutOf(value)); }
bool IsSplit(Value value) { return std::holds_alternative<Split>(LayoutOf(value)); }

// A node with the op and types of `model`, which may be from another module.
std::vector<Value> AppendLike(Module& target, const Node& model, const OpTypes& types,
                              const std::vector<Value>& operands,
                              const std::function<AxisLayout(int)>& layout_of_result) {
  std::vector<int> ids(operands.size());
  std::ranges::transform(operands, ids.begin(), Module::IdOf);
  const Node& node = target.Append(model.op, std::move(ids), types.results);
  for (int i = 0; i < std::ssize(node.results); ++i) {
    target.SetLayout(node.results[i], Layout({layout_of_result(i)}));
  }
  return target.Handles(node.results);
}

std::vector<Value> AppendPartial(Module& target, const Node& model, const OpTypes& types,
                                 const std::vector<Value>& operands) {
  return AppendLike(target, model, types, operands, [](int) { return Partial{}; });
}

// Whether the node only adds or reshapes partial sums, so that they can share an accumulator.
bool PassesSumsOn(const Node& node, const std::vector<Value>& operands) {
  if (operands.empty() || !std::ranges::all_of(operands, IsPartial)) return false;
  const auto* pointwise = node.As<PointwiseFunction>();
  return node.As<Reshaping>() != nullptr ||
         (pointwise != nullptr && pointwise->function == proto::FN_ADD &&
          operands[0].shape() == operands[1].shape());
}

// Makes the whole values of partial ones, each once.
class Accumulations {
 public:
  Value Complete(Value partial) {
    Value& whole = wholes_[Module::IdOf(partial)];
    if (!whole.valid()) whole = Accumulate(TermsOf(partial), partial.shape());
    return whole;
  }

 private:
  static std::vector<Value> TermsOf(Value partial) {
    Module& module = Module::Of(partial);
    std::vector<Value> terms;
    std::vector<Value> open = {partial};
    std::map<int, int> visits;
    while (!open.empty()) {
      const Value next = open.back();
      open.pop_back();
      const Node& node = module.producer(Module::IdOf(next));
      const std::vector<Value> operands = module.Handles(node.operands);
      // A sum that is met again stays a term, or repeated doubling would give exponentially many.
      if (++visits[Module::IdOf(next)] == 1 && PassesSumsOn(node, operands)) {
        open.insert(open.end(), operands.begin(), operands.end());
      } else {
        terms.push_back(next);
      }
    }
    return terms;
  }

  std::map<int, Value> wholes_;
};

absl::Status RowsDepend(const Node& node, absl::string_view how) {
  return InvalidArgument("the rows of a batch depend on each other: ", node.op->ToString(), " at '",
                         node.origin.name, "' ", how);
}

class BatchSplitter {
 public:
  BatchSplitter(const Module& step, int64_t batch) : step_(step), rows_{.size = batch} {}

  std::vector<Value> Replace(Rewriter& rewriter, const Node& node) {
    if (!status_.ok()) return {};
    target_ = &rewriter.target();
    std::vector<Value> operands = rewriter.Operands(node);
    const OpTypes types = step_.TypesOf(node);
    if (IsData(step_, node)) {
      return AppendLike(*target_, node, types, {}, [&](int) { return Split{rows_}; });
    }
    if (PassesSumsOn(node, operands)) return AppendPartial(*target_, node, types, operands);
    for (Value& operand : operands) {
      if (IsPartial(operand)) operand = accumulations_.Complete(operand);
    }
    if (std::ranges::none_of(operands, IsSplit)) {
      return AppendLike(*target_, node, types, operands, [](int) { return Replicated{}; });
    }
    const FactorRule rule = node.op->Factors(types).WithoutPositions();
    const absl::StatusOr<FactorRule::Part> part = BatchPart(node, rule, operands);
    status_ = part.status();
    return part.ok() ? AppendSplit(node, types, rule, *part, operands) : std::vector<Value>();
  }

  const absl::Status& status() const { return status_; }

 private:
  // The part of the op's factors that its split operands are all split along.
  static absl::StatusOr<FactorRule::Part> BatchPart(const Node& node, const FactorRule& rule,
                                                    const std::vector<Value>& operands) {
    if (node.origin.role == Role::kOptimizer) return RowsDepend(node, "has a weight for each row");
    std::optional<FactorRule::Part> common;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!IsSplit(operands[i])) continue;
      const auto part =
          rule.PartAt(rule.operands[i], std::get<Split>(LayoutOf(operands[i])).factor);
      if (!part || (common && *common != *part)) return RowsDepend(node, "mixes them");
      common = part;
    }
    if (rule.factors[common->factor].reduction != Partial::Kind::kSum &&
        !rule.PlaceOf(rule.results[0], *common)) {
      return RowsDepend(node, "takes their maximum");
    }
    return *common;
  }

  std::vector<Value> AppendSplit(const Node& node, const OpTypes& types, const FactorRule& rule,
                                 const FactorRule::Part& part, std::vector<Value> operands) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const std::optional<DimFactor> place = rule.PlaceOf(rule.operands[i], part);
      if (place && !IsSplit(operands[i])) operands[i] = TileOf(operands[i], *place);
    }
    return AppendLike(*target_, node, types, operands, [&](int result) -> AxisLayout {
      const std::optional<DimFactor> place = rule.PlaceOf(rule.results[result], part);
      return place ? AxisLayout(Split{*place}) : Partial{};
    });
  }

  // The batch factor runs backwards here: a value that has rows but no path from an input, such as
  // a mask or an expanded class token, is made again for each tile.
  Value TileOf(Value whole, const DimFactor& place) {
    const std::pair key(Module::IdOf(whole), place);
    if (const auto known = tiles_.find(key); known != tiles_.end()) return known->second;
    const Node& node = target_->producer(key.first);
    const OpTypes types = target_->TypesOf(node);
    const FactorRule rule = node.op->Factors(types).WithoutPositions();
    const auto result = std::ranges::find(node.results, key.first) - node.results.begin();
    if (IsFunction(whole, proto::FN_INDEX) && NumElements(whole.shape()) == rows_.size) {
      return tiles_[key] =
                 AppendLike(*target_, node, types, {}, [&](int) { return Split{place}; })[0];
    }
    const std::optional<FactorRule::Part> part = rule.PartAt(rule.results[result], place);
    const Value tile =
        part ? AppendSplit(node, types, rule, *part, target_->Handles(node.operands))[result]
             : LookUpTile(whole, place);
    return tiles_[key] = tile;
  }

  // Computes the value whole, and picks a tile's rows from it.
  Value LookUpTile(Value whole, const DimFactor& place) {
    if (NumElements(whole.shape()) == 0) return TileOf(Zeros(*target_, whole.type()), place);
    const Shape after(whole.shape().begin() + place.dim + 1, whole.shape().end());
    const int64_t inner = place.inner * NumElements(after);
    const int64_t outer = NumElements(whole.shape()) / (place.size * inner);
    const Value table = CopyOf(Reshape(whole, {outer, place.size, inner}));
    const Value rows = GatherRows(table, Iota(*target_, {1, place.size}), /*wrap_negative=*/false);
    return TileOf(Reshape(rows, whole.shape()), place);
  }

  const Module& step_;
  DimFactor rows_;
  Module* target_ = nullptr;
  Accumulations accumulations_;
  std::map<std::pair<int, DimFactor>, Value> tiles_;
  absl::Status status_;
};

// A sum over rows that involves a weight is complete only when all microbatches have run, so none
// of them can use it.
absl::Status CheckNoRowWaitsForAllRows(const Module& module) {
  const std::vector<bool> from_weights = DependsOnWeights(module);
  std::vector<const Node*> late_sum(module.value_count());
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    const Node* late = nullptr;
    for (int operand : node.operands) {
      if (late_sum[operand] != nullptr) late = late_sum[operand];
    }
    if (late != nullptr && IsPerMicrobatch(module, node.results[0])) {
      return RowsDepend(*late, "sums over them, and each row needs the sum");
    }
    if (node.As<Accumulation>() != nullptr && from_weights[node.results[0]]) {
      late = &module.producer(node.operands[0]);
    }
    for (int result : node.results) late_sum[result] = late;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Module> SplitBatch(const Module& step, int64_t batch) {
  if (batch == 1) return InvalidArgument("the batch has one row");
  BatchSplitter splitter(step, batch);
  Module split = Prune(Rewriter::Run(step, [&](Rewriter& rewriter, const Node& node) {
    return splitter.Replace(rewriter, node);
  }));
  RETURN_IF_ERROR(splitter.status());
  RETURN_IF_ERROR(split.status());
  RETURN_IF_ERROR(CheckNoRowWaitsForAllRows(split));
  return split;
}

bool SumsOverRows(const Module& split) {
  for (int value = 0; value < split.value_count(); ++value) {
    if (std::holds_alternative<Partial>(split.value(value).layout.axis(0))) return true;
  }
  return false;
}

Module KeepBatchWhole(const Module& step) {
  // With one microbatch, every value is its own partial sum.
  Accumulations accumulations;
  return Prune(Rewriter::Run(step, [&](Rewriter& rewriter, const Node& node) {
    std::vector<Value> operands = rewriter.Operands(node);
    for (Value& operand : operands) {
      if (node.origin.role == Role::kOptimizer && IsPartial(operand)) {
        operand = accumulations.Complete(operand);
      }
    }
    const bool has_rows = IsData(step, node) || std::ranges::any_of(operands, IsPartial);
    return AppendLike(rewriter.target(), node, step.TypesOf(node), operands,
                      [&](int) { return has_rows ? AxisLayout(Partial{}) : Replicated{}; });
  }));
}

}  // namespace pipeshard
