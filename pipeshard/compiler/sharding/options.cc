#include "pipeshard/compiler/sharding/options.h"

#include <algorithm>
#include <set>

#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/sharding/propagation.h"

namespace pipeshard {
namespace {

using Part = FactorRule::Part;

// Bounds the tables of the search. The largest parts stay.
constexpr size_t kMostParts = 6;

bool Contains(const Part& whole, const Part& part) {
  return whole.factor == part.factor && whole != part && part.inner % whole.inner == 0 &&
         (whole.size * whole.inner) % (part.size * part.inner) == 0;
}

// Trades a node's parts with the factors that are known of its tensors. Returns whether it learned
// any.
bool Exchange(const Node& node, const FactorRule& rule, std::set<Part>& parts,
              std::vector<std::set<DimFactor>>& factors) {
  const size_t before = parts.size();
  const auto for_each_tensor = [&](const auto& visit) {
    for (size_t i = 0; i < node.operands.size(); ++i)
      visit(rule.operands[i], factors[node.operands[i]]);
    for (size_t i = 0; i < node.results.size(); ++i)
      visit(rule.results[i], factors[node.results[i]]);
  };
  for_each_tensor([&](const FactorRule::Dims& dims, const std::set<DimFactor>& known) {
    for (const DimFactor& place : known) {
      if (const std::optional<Part> part = rule.PartAt(dims, place)) parts.insert(*part);
    }
  });
  bool taught = false;
  for_each_tensor([&](const FactorRule::Dims& dims, std::set<DimFactor>& known) {
    for (const Part& part : parts) {
      if (const auto place = rule.PlaceOf(dims, part)) taught |= known.insert(*place).second;
    }
  });
  return taught || parts.size() > before;
}

// The node that shows a value another way, or in another type; null if there is none.
const Node* Disguise(const Module& module, int value) {
  const Node& node = module.producer(value);
  const auto* pointwise = node.As<PointwiseFunction>();
  const bool is_cast =
      IsQuantizing(node) || (pointwise != nullptr && pointwise->function == proto::FN_CAST);
  return !IsPerMicrobatch(module, value) && (node.op->IsView() || is_cast) ? &node : nullptr;
}

int Undisguised(const Module& module, int value) {
  while (const Node* node = Disguise(module, value)) value = node->operands[0];
  return value;
}

MeshLayout UndisguisedLayout(const Module& module, int value, MeshLayout layout) {
  while (const Node* node = Disguise(module, value)) {
    const FactorRule rule = node->op->Factors(module.TypesOf(*node));
    layout = OperandLayout(rule, StrategyFor(rule, rule.results[0], layout), 0);
    value = node->operands[0];
  }
  return layout;
}

}  // namespace

MeshLayout Option::OperandGradient(int operand) const {
  MeshLayout layout = operands[operand];
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (FactorOf(layout[axis]) == nullptr && (strategy[axis].part || defers_sum[axis])) {
      layout[axis] = Partial{};
    }
  }
  return layout;
}

MeshLayout Option::ResultGradient() const {
  MeshLayout layout = Completed(results[0]);
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (defers_sum[axis]) layout[axis] = Partial{};
  }
  return layout;
}

OptionFinder::OptionFinder(const Module& module, const Chain& chain, const Parallelism& given)
    : module_(module),
      chain_(chain),
      sharding_{given.sharding, given.column_sharding ? given.column_sharding : given.sharding},
      from_weights_(DependsOnWeights(module)) {
  for (const NodeId id : chain.links)
    rules_.push_back(module.node(id).op->Factors(module.TypesOf(module.node(id))));
  FindParts();
}

absl::StatusOr<OptionFinder> OptionFinder::Create(const Module& module, const Chain& chain,
                                                  const Parallelism& given) {
  OptionFinder finder(module, chain, given);
  std::map<std::string, int> values;
  for (const StateEntry& state : module.tables().state)
    values[state.description.name()] = state.value;
  for (const OutputEntry& name : module.tables().names) {
    if (name.value >= 0 && chain.link_of[module.value(name.value).node] != Chain::kUnanchored) {
      values[name.name] = name.value;
    }
  }
  for (const auto& [name, sharding] : given.values) {
    if (!values.contains(name)) {
      return InvalidArgument("cannot shard '", name,
                             "': it is neither a weight nor a named value on the way from weights "
                             "and data to the loss");
    }
    const TensorType& type = module.value(values[name]).type;
    for (const std::optional<int>& dim : {sharding.rows, sharding.columns}) {
      if (dim && (*dim < 0 || *dim >= std::ssize(type.shape))) {
        return InvalidArgument("cannot shard '", name, "': ", type.ToString(), " has no dimension ",
                               *dim);
      }
    }
    finder.given_values_[values[name]] = sharding;
  }
  return finder;
}

// A factor that one op sees whole may be a product for its neighbours: the columns of a projection
// are heads and widths for the attention after it. Only the finest parts are offered.
void OptionFinder::FindParts() {
  std::vector<std::set<Part>> parts(chain_.size());
  for (int link = 0; link < chain_.size(); ++link) {
    for (int factor = 0; factor < std::ssize(rules_[link].factors); ++factor) {
      const FactorRule::Factor& facts = rules_[link].factors[factor];
      if (facts.splittable && facts.size > 1) parts[link].insert({factor, facts.size});
    }
    if (const std::optional<Part> batch = BatchPart(link)) parts[link].insert(*batch);
  }
  std::vector<std::set<DimFactor>> factors(module_.value_count());
  for (bool changed = true; std::exchange(changed, false);) {
    for (int step = 0; step < 2 * chain_.size(); ++step) {
      const int link = std::min(step, 2 * chain_.size() - 1 - step);
      changed |= Exchange(NodeOf(link), rules_[link], parts[link], factors);
    }
  }
  for (int link = 0; link < chain_.size(); ++link) {
    const std::optional<Part> batch = BatchPart(link);
    std::vector<Part>& finest = parts_.emplace_back();
    std::ranges::copy_if(parts[link], std::back_inserter(finest), [&](const Part& part) {
      return part == batch ||
             (std::ranges::none_of(parts[link],
                                   [&](const Part& other) { return Contains(part, other); }) &&
              Suits(module_, NodeOf(link), rules_[link], {AxisStrategy{part}}));
    });
    std::ranges::stable_sort(
        finest, {}, [&](const Part& part) { return std::pair(part != batch, -part.size); });
    finest.resize(std::min(finest.size(), kMostParts));
  }
}

std::optional<Part> OptionFinder::BatchPart(int link) const {
  const Node& node = NodeOf(link);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const AxisLayout time = module_.value(node.operands[i]).layout.axis(0);
    if (const DimFactor* rows = FactorOf(time))
      return rules_[link].PartAt(rules_[link].operands[i], *rows);
  }
  const AxisLayout time = module_.value(node.results[0]).layout.axis(0);
  const DimFactor* rows = FactorOf(time);
  return rows == nullptr ? std::nullopt : rules_[link].PartAt(rules_[link].results[0], *rows);
}

bool OptionFinder::IsWeightLike(int value) const {
  return from_weights_[value] && !IsPerMicrobatch(module_, value);
}

// Each with whether it defers the sum of its gradient.
std::vector<std::pair<AxisStrategy, bool>> OptionFinder::AxisOptions(int link, int axis,
                                                                     int axes) const {
  if ((axes & OnlyAxis(axis)) == 0) return {{}};
  const std::optional<Part> batch = BatchPart(link);
  if (sharding_[axis] && sharding_[axis] != Sharding::kTensor) return {{{batch}, false}};
  std::vector<std::pair<AxisStrategy, bool>> options;
  for (const Part& part : parts_[link]) {
    if (!sharding_[axis] || part != batch) options.emplace_back(AxisStrategy{part}, false);
  }
  options.emplace_back();
  if (NodeOf(link).op->IsView() || IsQuantizing(NodeOf(link))) {
    options.emplace_back(AxisStrategy{}, true);
  }
  return options;
}

bool OptionFinder::LeavesWeightsWhole(int link, const Option& option, int axis) const {
  const Node& node = NodeOf(link);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Shape& shape = module_.value(node.operands[i]).type.shape;
    if (IsWeightLike(node.operands[i]) && FactorOf(option.operands[i][axis]) == nullptr &&
        std::ranges::count_if(shape, [](int64_t size) { return size > 1; }) >= 2) {
      return true;
    }
  }
  return false;
}

const ValueSharding* OptionFinder::GivenFor(int value) const {
  const auto given = given_values_.find(Undisguised(module_, value));
  return given == given_values_.end() ? nullptr : &given->second;
}

bool OptionFinder::Obeys(int value, const MeshLayout& layout) const {
  const ValueSharding* given = GivenFor(value);
  if (given == nullptr) return true;
  const MeshLayout seen = UndisguisedLayout(module_, value, layout);
  const auto matches = [](const AxisLayout& axis, const std::optional<int>& dim) {
    return dim ? FactorOf(axis) != nullptr && FactorOf(axis)->dim == *dim : axis == AxisLayout();
  };
  return matches(seen[0], given->rows) && matches(seen[1], given->columns);
}

const proto::Location* OptionFinder::HomeOf(int link, int value) const {
  if (homes_.empty() || !IsWeightLike(value)) return nullptr;
  const auto* state = module_.producer(Undisguised(module_, value)).As<StateSource>();
  if (state == nullptr) return nullptr;
  return LocationOn(module_.tables().state[state->index].description, homes_[link].mesh);
}

bool OptionFinder::MovesWeights(int link, const Option& option) const {
  const std::vector<int>& operands = NodeOf(link).operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    const proto::Location* home = HomeOf(link, operands[i]);
    if (home == nullptr) continue;
    const auto suits = [&](const AxisLayout& used, const AxisLayout& held) {
      return used == held || (homes_[link].gathers_weights && used == AxisLayout());
    };
    const MeshLayout used = UndisguisedLayout(module_, operands[i], option.operands[i]);
    if (!std::ranges::equal(used, MeshLayoutOf(*home), suits)) return true;
  }
  return false;
}

std::vector<Option> OptionFinder::OptionsOf(int link, int axes) const {
  const Node& node = NodeOf(link);
  const FactorRule& rule = rules_[link];
  std::vector<Option> options;
  for (const auto& [rows, rows_defer] : AxisOptions(link, 0, axes)) {
    for (const auto& [columns, columns_defer] : AxisOptions(link, 1, axes)) {
      Option option = {{rows, columns}, {rows_defer, columns_defer}};
      bool allowed = Suits(module_, node, rule, option.strategy);
      for (int i = 0; i < std::ssize(node.operands); ++i) {
        option.operands.push_back(OperandLayout(rule, option.strategy, i));
        if (IsWeightLike(node.operands[i])) allowed &= Obeys(node.operands[i], option.operands[i]);
      }
      for (int i = 0; i < std::ssize(node.results); ++i) {
        allowed &= Obeys(node.results[i],
                         option.results.emplace_back(ResultLayout(rule, option.strategy, i)));
      }
      for (int axis = 0; axis < kMeshAxes; ++axis) {
        option.disobeys |= (axes & OnlyAxis(axis)) != 0 && sharding_[axis] == Sharding::kTensor &&
                           LeavesWeightsWhole(link, option, axis);
      }
      option.disobeys |= MovesWeights(link, option);
      if (allowed) options.push_back(std::move(option));
    }
  }
  return options;
}

std::string OptionFinder::KeyOf(int link) const {
  const Node& node = NodeOf(link);
  std::string key;
  for (const Part& part : parts_[link])
    absl::StrAppend(&key, part.factor, ":", part.size, "x", part.inner, ",");
  for (int value : node.operands) {
    const proto::Location* home = HomeOf(link, value);
    if (home == nullptr) continue;
    absl::StrAppend(&key, "on ", homes_[link].mesh.value(),
                    WithMesh({}, MeshLayoutOf(*home)).ToString());
    for (; const Node* view = Disguise(module_, value); value = view->operands[0]) {
      absl::StrAppend(&key, view->op->ToString());
    }
  }
  const auto is_given = [&](int value) { return GivenFor(value) != nullptr; };
  if (std::ranges::any_of(node.operands, is_given) || std::ranges::any_of(node.results, is_given)) {
    absl::StrAppend(&key, "link ", link);
  }
  return key;
}

}  // namespace pipeshard
