#include "pipeshard/compiler/passes/microbatch_builder.h"

#include <algorithm>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// A float32 holds a digit of this base exactly, and an int64 has three.
constexpr double kDigitBase = 0x1p22;

NodeCall CallThatMade(Value value) {
  Module& module = Module::Of(value);
  const Node& node = module.producer(Module::IdOf(value));
  return {node, module.TypesOf(node), module.Handles(node.operands)};
}

std::vector<Value> TermsOf(Value partial) {
  std::vector<Value> terms;
  std::vector<Value> open = {partial};
  std::map<int, int> visits;
  while (!open.empty()) {
    const Value next = open.back();
    open.pop_back();
    const NodeCall call = CallThatMade(next);
    // A sum that is met again stays a term, or repeated doubling would give exponentially many.
    if (++visits[Module::IdOf(next)] == 1 && call.PassesSumsOn()) {
      open.insert(open.end(), call.operands.begin(), call.operands.end());
    } else {
      terms.push_back(next);
    }
  }
  return terms;
}

// As [outside the factor, the factor, inside it].
Value AroundRows(Value x, const DimFactor& rows) {
  const Shape after(x.shape().begin() + rows.dim + 1, x.shape().end());
  const int64_t inner = rows.inner * NumElements(after);
  return Reshape(x, {NumElements(x.shape()) / (rows.size * inner), rows.size, inner});
}

}  // namespace

AxisLayout TimeLayoutOf(Value value) {
  return Module::Of(value).value(Module::IdOf(value)).layout.axis(0);
}
bool IsPartialInTime(Value value) { return std::holds_alternative<Partial>(TimeLayoutOf(value)); }
bool IsSplitInTime(Value value) { return std::holds_alternative<Split>(TimeLayoutOf(value)); }

std::optional<FactorRule::Part> NodeCall::BatchPart() const {
  const FactorRule factors = rule();
  std::optional<FactorRule::Part> common;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!IsSplitInTime(operands[i])) continue;
    const DimFactor rows = std::get<Split>(TimeLayoutOf(operands[i])).factor;
    const auto part = factors.PartAt(factors.operands[i], rows);
    if (!part || (common && *common != *part)) return std::nullopt;
    common = part;
  }
  const bool is_summed = common && factors.factors[common->factor].reduction == Partial::Kind::kSum;
  return is_summed || (common && factors.PlaceOf(factors.results[0], *common)) ? common
                                                                               : std::nullopt;
}

bool NodeCall::PassesSumsOn() const {
  if (operands.empty() || !std::ranges::all_of(operands, IsPartialInTime)) return false;
  const auto* pointwise = node.As<PointwiseFunction>();
  return node.As<Reshaping>() != nullptr ||
         (pointwise != nullptr && pointwise->function == proto::FN_ADD &&
          operands[0].shape() == operands[1].shape());
}

std::vector<Value> MicrobatchBuilder::Append(const NodeCall& call, const AxisLayout& layout) {
  std::vector<int> ids(call.operands.size());
  std::ranges::transform(call.operands, ids.begin(), Module::IdOf);
  const Node& node = target_.Append(call.node.op, std::move(ids), call.types.results);
  for (int result : node.results) target_.SetLayout(result, Layout({layout}));
  return target_.Handles(node.results);
}

std::vector<Value> MicrobatchBuilder::AppendSplit(NodeCall call, const FactorRule::Part& part) {
  const FactorRule rule = call.rule();
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const std::optional<DimFactor> place = rule.PlaceOf(rule.operands[i], part);
    if (place && TimeLayoutOf(call.operands[i]) == AxisLayout())
      call.operands[i] = TileOf(call.operands[i], *place);
  }
  std::vector<Value> results = Append(call, Partial{});
  for (size_t i = 0; i < results.size(); ++i) {
    if (const std::optional<DimFactor> place = rule.PlaceOf(rule.results[i], part))
      target_.SetLayout(Module::IdOf(results[i]), Layout({Split{*place}}));
  }
  return results;
}

Value MicrobatchBuilder::Whole(Value value) {
  if (TimeLayoutOf(value) == AxisLayout()) return value;
  Value& whole = wholes_[Module::IdOf(value)];
  if (whole.valid()) return whole;
  if (value.dtype() != DType::kFloat32) return whole = JoinIntegers(value);
  if (IsSplitInTime(value) && !has_one_microbatch_) return whole = Join(value);
  return whole = Accumulate(TermsOf(value), value.shape());
}

// Each microbatch gives its rows among zeros, so the sums over devices and stages need no change.
Value MicrobatchBuilder::Join(Value value) {
  if (NumElements(value.shape()) == 0) return Zeros(target_, value.type());
  const DimFactor rows = std::get<Split>(TimeLayoutOf(value)).factor;
  const Value spread = Apply({value}, [&](const std::vector<Value>& x) {
    return ScatterRows(AroundRows(x[0], rows), Iota(Module::Of(x[0]), {1, rows.size}), rows.size);
  });
  return Accumulate({spread}, value.shape());
}

// Only floats are accumulated.
Value MicrobatchBuilder::JoinIntegers(Value value) {
  const auto whole_digit = [&](double unit) {
    const Value digit = Apply({value}, [&](const std::vector<Value>& given) {
      const Value x = given[0];
      if (x.dtype() == DType::kBool) return Cast(x, DType::kFloat32);
      const Value shifted = x / ScalarLike(x, unit);
      return Cast(shifted - shifted / ScalarLike(x, kDigitBase) * kDigitBase, DType::kFloat32);
    });
    return Cast(Whole(digit), value.dtype());
  };
  Value whole = whole_digit(1);
  if (value.dtype() == DType::kBool) return whole;
  for (const double unit : {kDigitBase, kDigitBase * kDigitBase})
    whole = whole + whole_digit(unit) * unit;
  return whole;
}

// The new nodes belong to the pass that has made the value.
Value MicrobatchBuilder::Apply(const std::vector<Value>& values, const Formula& rowwise) {
  Module formula;
  std::vector<Value> inputs;
  inputs.reserve(values.size());
  for (const Value value : values)
    inputs.push_back(AddInput(formula, absl::StrCat(inputs.size()), value.type()));
  const int result = Module::IdOf(rowwise(inputs));
  const Origin outer = target_.origin();
  const Origin& own = target_.producer(Module::IdOf(values[0])).origin;
  target_.set_origin({own.name, own.role, own.forward_node});
  std::vector<Value> made = values;
  for (NodeId id(static_cast<int>(values.size())); id <= formula.last_node(); ++id) {
    NodeCall call = {formula.node(id), formula.TypesOf(formula.node(id))};
    for (int operand : call.node.operands) call.operands.push_back(made[operand]);
    const bool is_partial = std::ranges::any_of(call.operands, IsPartialInTime);
    const std::optional<FactorRule::Part> part = call.BatchPart();
    made.push_back(part ? AppendSplit(call, *part)[0]
                        : Append(call, is_partial ? AxisLayout(Partial{}) : Replicated{})[0]);
  }
  target_.set_origin(outer);
  return made[result];
}

// The batch factor runs backwards here: a value that has rows but no path from an input, such as a
// mask or an expanded class token, is made again for each tile.
Value MicrobatchBuilder::TileOf(Value whole, const DimFactor& place) {
  const std::pair key(Module::IdOf(whole), place);
  if (const auto known = tiles_.find(key); known != tiles_.end()) return known->second;
  const NodeCall call = CallThatMade(whole);
  if (IsFunction(whole, proto::FN_INDEX) && NumElements(whole.shape()) == batch_)
    return tiles_[key] = Append(call, Split{place})[0];
  const FactorRule rule = call.rule();
  const int result = key.first - call.node.results[0];
  const std::optional<FactorRule::Part> part = rule.PartAt(rule.results[result], place);
  const bool is_cheap = call.node.op->IsView() || call.node.As<Gathering>() != nullptr;
  const Value tile = part && (is_cheap || !is_looked_up_(whole)) ? AppendSplit(call, *part)[result]
                                                                 : LookUpTile(whole, place);
  return tiles_[key] = tile;
}

// Computes the value whole, and picks a tile's rows from it.
Value MicrobatchBuilder::LookUpTile(Value whole, const DimFactor& place) {
  if (NumElements(whole.shape()) == 0) return TileOf(Zeros(target_, whole.type()), place);
  const Value table = CopyOf(AroundRows(whole, place));
  const Value rows = GatherRows(table, Iota(target_, {1, place.size}), /*wrap_negative=*/false);
  return TileOf(Reshape(rows, whole.shape()), place);
}

}  // namespace pipeshard
