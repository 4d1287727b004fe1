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
// So does this. Beyond it, a further axis splits what the last one of its kind does.
constexpr size_t kMostOptions = 128;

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
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (FactorOf(layout[axis]) == nullptr && (strategy[axis].part || HasAxis(defers_sum, axis))) {
      layout[axis] = Partial{};
    }
  }
  return layout;
}

MeshLayout Option::ResultGradient() const {
  return With(Completed(results[0]), defers_sum, Partial{});
}

OptionFinder::OptionFinder(const Module& module, const Chain& chain)
    : module_(module), chain_(chain), from_weights_(DependsOnWeights(module)) {
  for (const NodeId id : chain.links)
    rules_.push_back(module.node(id).op->Factors(module.TypesOf(module.node(id))));
  FindParts();
  FindSequenceParts();
  FindHeadParts();
}

absl::StatusOr<OptionFinder> OptionFinder::Create(const Module& module, const Chain& chain,
                                                  const Parallelism& given) {
  OptionFinder finder(module, chain);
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
      if (facts.splittable && facts.size > 1 && factor != QueryFactor(link))
        parts[link].insert({factor, facts.size});
    }
    if (const std::optional<Part> batch = BatchPart(link)) parts[link].insert(*batch);
  }
  Propagate(parts);
  for (int link = 0; link < chain_.size(); ++link) {
    const std::optional<Part> batch = BatchPart(link);
    std::vector<Part>& finest = parts_.emplace_back();
    std::ranges::copy_if(parts[link], std::back_inserter(finest), [&](const Part& part) {
      if (part.factor == QueryFactor(link)) return false;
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

// The sequence is what attention's queries count, and is followed from there.
void OptionFinder::FindSequenceParts() {
  std::vector<std::set<Part>> parts(chain_.size());
  for (int link = 0; link < chain_.size(); ++link) {
    const std::optional<int> factor = QueryFactor(link);
    if (!factor) continue;
    const int64_t size = rules_[link].factors[*factor].size;
    parts[link].insert({*factor, size});
    most_context_ = std::max(most_context_, size);
  }
  Propagate(parts);
  for (int link = 0; link < chain_.size(); ++link) {
    std::vector<Part>& own = sequence_parts_.emplace_back();
    std::ranges::copy_if(parts[link], std::back_inserter(own), [&](const Part& part) {
      return own.size() < kMostParts && part != BatchPart(link) &&
             Suits(module_, NodeOf(link), rules_[link], {AxisStrategy{part}});
    });
  }
}

void OptionFinder::FindHeadParts() {
  head_parts_.resize(chain_.size());
  for (int link = 0; link < chain_.size(); ++link) {
    if (NodeOf(link).As<Attending>() == nullptr) continue;
    for (const int factor : rules_[link].operands[0][1])
      head_parts_[link].insert({factor, rules_[link].factors[factor].size});
  }
  Propagate(head_parts_);
}

void OptionFinder::Propagate(std::vector<std::set<Part>>& parts) const {
  std::vector<std::set<DimFactor>> factors(module_.value_count());
  for (bool changed = true; std::exchange(changed, false);) {
    for (int step = 0; step < 2 * chain_.size(); ++step) {
      const int link = std::min(step, 2 * chain_.size() - 1 - step);
      changed |= Exchange(NodeOf(link), rules_[link], parts[link], factors);
    }
  }
}

std::optional<int> OptionFinder::QueryFactor(int link) const {
  return NodeOf(link).As<Attending>() == nullptr ? std::nullopt : QueryFactorOf(rules_[link]);
}

std::optional<Part> OptionFinder::ExpertPart(int link) const {
  return NodeOf(link).As<Routing>() == nullptr ? std::nullopt : ExpertPartOf(rules_[link]);
}

int64_t OptionFinder::CountExperts() const {
  int64_t fewest = 0;
  for (int link = 0; link < chain_.size(); ++link) {
    const std::optional<Part> experts = ExpertPart(link);
    if (experts && (fewest == 0 || experts->size < fewest)) fewest = experts->size;
  }
  return fewest;
}

bool OptionFinder::TouchesSequence(int link, const Part& part) const {
  return std::ranges::any_of(sequence_parts_[link], [&](const Part& period) {
    return part == period || Contains(part, period) ||
           (part.factor == period.factor && part.inner == period.size * period.inner);
  });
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

std::pair<int, MeshLayout> OptionFinder::Behind(int link, int operand, const Option& option) const {
  const int value = NodeOf(link).operands[operand];
  return {Undisguised(module_, value), UndisguisedLayout(module_, value, option.operands[operand])};
}

bool OptionFinder::IsWeightLike(int value) const {
  return from_weights_[value] && !IsPerMicrobatch(module_, value);
}

std::vector<Part> OptionFinder::PartsAlong(int link, AxisKind kind,
                                           const std::vector<AxisKind>& all) const {
  const bool beside_context = std::ranges::count(all, AxisKind::kContext) > 0;
  const bool beside_experts = std::ranges::count(all, AxisKind::kExpert) > 0;
  const std::optional<Part> batch = BatchPart(link);
  const std::optional<Part> experts = ExpertPart(link);
  if (kind == AxisKind::kExpert && experts) return {*experts};
  if (kind == AxisKind::kExpert && chain_.interior.nodes[chain_.links[link]]) return {};
  if (AlwaysSplitsBatch(kind)) return batch ? std::vector{*batch} : std::vector<Part>();
  const std::vector<Part>& sequence = sequence_parts_[link];
  const bool follows_sequence = kind == AxisKind::kContext && !sequence.empty();
  std::vector<Part> parts = follows_sequence ? sequence : std::vector<Part>();
  if (follows_sequence && !QueryFactor(link)) return parts;
  for (Part part : parts_[link]) {
    if ((part == batch || part == experts) && (kind == AxisKind::kTensor || follows_sequence))
      continue;
    if (part == experts && beside_experts) continue;  // All ops must agree on who has an expert.
    // A context axis divides each period of the sequence, which leaves the periods to this one.
    for (const Part& period : beside_context ? sequence : std::vector<Part>()) {
      const int64_t inner = period.size * period.inner;
      if (!Contains(part, period)) continue;
      part = part.size * part.inner == inner
                 ? period
                 : Part{part.factor, part.size * part.inner / inner, inner};
    }
    parts.push_back(part);
  }
  return parts;
}

// Only their strategies, and where they defer sums.
std::vector<Option> OptionFinder::Combinations(int link, const std::vector<AxisKind>& kinds,
                                               MeshAxes wide) const {
  const bool is_linear = NodeOf(link).op->IsView() || IsQuantizing(NodeOf(link));
  std::vector<Option> options(1);
  std::map<AxisKind, int> last_of_kind;
  for (int axis = 0; axis < std::ssize(kinds); ++axis) {
    if (!HasAxis(wide, axis)) continue;
    const AxisKind kind = kinds[axis];
    const std::vector<Part> parts = PartsAlong(link, kind, kinds);
    const bool is_bound =
        AlwaysSplitsBatch(kind) || (kind == AxisKind::kContext && !sequence_parts_[link].empty());
    const bool follows =
        last_of_kind.contains(kind) && options.size() * (parts.size() + 2) > kMostOptions;
    for (const Option& outer : std::exchange(options, {})) {
      const auto add = [&](const std::optional<Part>& part, bool defers) {
        Option& option = options.emplace_back(outer);
        option.strategy[axis].part = part;
        option.defers_sum |= defers ? OnlyAxis(axis) : 0;
      };
      if (follows) {
        add(outer.strategy[last_of_kind[kind]].part, HasAxis(outer.defers_sum, last_of_kind[kind]));
        continue;
      }
      for (const Part& part : parts) add(part, false);
      if (!is_bound || parts.empty()) add(std::nullopt, false);
      if (!is_bound && is_linear) add(std::nullopt, true);
    }
    last_of_kind[kind] = axis;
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

// Along an expert axis, the layout of the experts' interior is called partial.
void OptionFinder::KeepSlotRows(int link, int axis, Option& option) const {
  const Node& node = NodeOf(link);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (chain_.interior.values[node.operands[i]]) option.operands[i][axis] = Partial{};
  }
  if (!chain_.interior.values[node.results[0]]) return;
  option.results[0][axis] = Partial{};
  option.defers_sum |= OnlyAxis(axis);
}

std::vector<Option> OptionFinder::OptionsOf(int link, const std::vector<AxisKind>& kinds,
                                            MeshAxes wide) const {
  const Node& node = NodeOf(link);
  const FactorRule& rule = rules_[link];
  std::vector<Option> options;
  for (Option& option : Combinations(link, kinds, wide)) {
    bool allowed = Suits(module_, node, rule, option.strategy);
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      option.operands.push_back(OperandLayout(rule, option.strategy, i));
      if (IsWeightLike(node.operands[i])) allowed &= Obeys(node.operands[i], option.operands[i]);
    }
    for (int i = 0; i < std::ssize(node.results); ++i) {
      allowed &= Obeys(node.results[i],
                       option.results.emplace_back(ResultLayout(rule, option.strategy, i)));
    }
    for (int axis = 0; axis < std::ssize(kinds); ++axis) {
      if (HasAxis(wide, axis) && kinds[axis] == AxisKind::kExpert) KeepSlotRows(link, axis, option);
      option.disobeys |= HasAxis(wide, axis) && kinds[axis] == AxisKind::kTensor &&
                         LeavesWeightsWhole(link, option, axis);
    }
    option.disobeys |= MovesWeights(link, option);
    if (allowed) options.push_back(std::move(option));
  }
  return options;
}

std::string OptionFinder::KeyOf(int link) const {
  const Node& node = NodeOf(link);
  std::string key;
  for (const Part& part : parts_[link])
    absl::StrAppend(&key, part.factor, ":", part.size, "x", part.inner, ",");
  for (const Part& part : sequence_parts_[link])
    absl::StrAppend(&key, part.factor, ":", part.size, "x", part.inner, ";");
  if (chain_.interior.values[node.results[0]]) key += "inside";
  for (int value : node.operands) {
    if (chain_.interior.values[value]) key += "slots";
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
