#include "pipeshard/compiler/sharding/link_facts.h"

#include <algorithm>
#include <map>
#include <set>

#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/ops/kernels_of.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

bool IsPointwise(const Node& node) { return node.As<PointwiseFunction>() != nullptr; }

// Which program a pointwise op joins is not known before lowering, so these are its usual shares.
void AddPointwise(proto::Function function, const OpTypes& types, PassOps& pass) {
  constexpr double kShareOfBytes = 0.15;
  constexpr double kShareOfALaunch = 0.25;
  for (const auto* tensors : {&types.operands, &types.results}) {
    for (const TensorType& type : *tensors) {
      pass.pointwise.bytes += kShareOfBytes * static_cast<double>(type.bytes());
    }
  }
  pass.pointwise.operations +=
      OperationsOf(function) * static_cast<double>(NumElements(types.results[0].shape));
  pass.launches += kShareOfALaunch;
}

void AddOp(const Module& module, const Node& node, bool accumulates, PassOps& pass) {
  if (node.op->IsView() || IsSource(node)) return;
  const OpTypes types = module.TypesOf(node);
  if (IsPointwise(node)) return AddPointwise(node.As<PointwiseFunction>()->function, types, pass);
  for (proto::Kernel& kernel : KernelsOf(*node.op, types, accumulates)) {
    pass.kernels.push_back(std::move(kernel));
    ++pass.launches;
  }
}

// Follows lowering: a view has no memory, and a pointwise value has some only if another kind of op
// reads it, or it sums products. The backward pass computes the others again from their operands.
class SavedValues {
 public:
  SavedValues(const Module& module, const Chain& chain, std::vector<LinkFacts>& facts)
      : module_(module), chain_(chain), facts_(facts), is_stored_(module.value_count()) {
    for (const NodeId id : chain.links) {
      const Node& node = module.node(id);
      if (IsSumOfProducts(module, node.results[0])) is_stored_[node.results[0]] = true;
      if (IsPointwise(node)) continue;
      for (int operand : node.operands) is_stored_[operand] = true;
      for (int result : node.results) is_stored_[result] = true;
    }
  }

  // `reader` is the link whose backward op reads the value.
  void Save(int value, int reader) {
    std::vector<std::pair<int, int>> open = {{value, reader}};
    while (!open.empty()) {
      const auto [next, link] = open.back();
      open.pop_back();
      const int memory = MemoryOf(next);
      if (!IsForward(memory)) continue;
      if (!seen_.insert(memory).second) {
        if (is_stored_[memory]) Mark(link, next, &LinkFacts::is_saved_again);
        continue;
      }
      const int maker = chain_.link_of[module_.value(memory).node];
      if (!is_stored_[memory]) {
        for (int operand : module_.producer(memory).operands) open.emplace_back(operand, maker);
      } else if (module_.value(next).type.bytes() == module_.value(memory).type.bytes() &&
                 Mark(link, next)) {
        saved_.emplace_back(link, next);
      } else if (Mark(maker, memory)) {
        saved_.emplace_back(maker, memory);
      }
    }
  }

  // Once all are saved.
  void MarkRemade() {
    for (const auto& [link, value] : saved_) {
      if (CanBeRemade(MemoryOf(value))) Mark(link, value, &LinkFacts::is_remade);
    }
  }

 private:
  bool CanBeRemade(int memory) const {
    const Node& maker = module_.producer(memory);
    if (memory != maker.results[0] || (!IsPointwise(maker) && maker.As<Normalization>() == nullptr))
      return false;
    std::set<int> visited;
    for (std::vector open = maker.operands; !open.empty();) {
      const int next = MemoryOf(open.back());
      open.pop_back();
      if (!IsForward(next) || seen_.contains(next) || !visited.insert(next).second) continue;
      if (is_stored_[next]) return false;
      std::ranges::copy(module_.producer(next).operands, std::back_inserter(open));
    }
    return true;
  }

  bool IsForward(int value) const {
    return chain_.link_of[module_.value(value).node] != Chain::kUnanchored &&
           module_.producer(value).origin.role == Role::kForward;
  }

  int MemoryOf(int value) const {
    while (IsForward(value) && module_.producer(value).op->IsView())
      value = module_.producer(value).operands[0];
    return value;
  }

  bool Mark(int link, int value, std::vector<bool> LinkFacts::*marks = &LinkFacts::is_saved) {
    std::vector<int> tensors = module_.node(chain_.links[link]).operands;
    std::ranges::copy(module_.node(chain_.links[link]).results, std::back_inserter(tensors));
    const auto at = std::ranges::find(tensors, value);
    if (at != tensors.end()) (facts_[link].*marks)[at - tensors.begin()] = true;
    return at != tensors.end();
  }

  const Module& module_;
  const Chain& chain_;
  std::vector<LinkFacts>& facts_;
  std::vector<bool> is_stored_;
  std::set<int> seen_;
  std::vector<std::pair<int, int>> saved_;  // A link, and the value that counts there.
};

std::string KeyOf(const Module& module, const Node& node, const LinkFacts& facts) {
  std::string key = node.op->ToString();
  for (const auto* values : {&node.operands, &node.results}) {
    for (int value : *values) {
      absl::StrAppend(&key, module.value(value).type.ToString(),
                      module.value(value).layout.ToString());
    }
  }
  for (const PassOps* pass : {&facts.backward, &facts.weight_gradient}) {
    absl::StrAppend(&key, "|", pass->pointwise.operations, ",", pass->pointwise.bytes);
    for (const proto::Kernel& kernel : pass->kernels) kernel.AppendToString(&key);
  }
  for (size_t i = 0; i < facts.is_saved.size(); ++i) {
    absl::StrAppend(&key, facts.has_gradient[i] ? "g" : "-", facts.is_saved[i] ? "s" : "-",
                    facts.is_remade[i] ? "r" : "");
  }
  return key;
}

bool IsTrained(const Module& module, const Node& node) {
  const auto* state = node.As<StateSource>();
  return state != nullptr && IsWeight(module, node) &&
         module.tables().state[state->index].updated >= 0;
}

}  // namespace

std::vector<TiedWeight> TiedWeightsOf(const Module& module, const Chain& chain) {
  ByNode<std::set<int>> weights_in(module.node_count());  // For nodes that are not anchored.
  std::map<int, std::vector<TiedWeight::Use>> uses;
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (node.origin.role != Role::kForward) continue;
    if (IsTrained(module, node)) weights_in[id] = {node.results[0]};
    for (int operand = 0; operand < std::ssize(node.operands); ++operand) {
      for (const int weight : weights_in[module.value(node.operands[operand]).node]) {
        if (chain.link_of[id] == Chain::kUnanchored) {
          weights_in[id].insert(weight);
        } else {
          uses[weight].push_back({chain.link_of[id], operand});
        }
      }
    }
  }
  std::vector<TiedWeight> tied;
  for (auto& [weight, own] : uses) {
    if (own.size() < 2) continue;
    tied.push_back({static_cast<double>(module.value(weight).type.bytes()), std::move(own)});
  }
  return tied;
}

ByNode<bool> WeightGradientNodes(const Module& module, const Chain& chain) {
  ByNode<bool> can_wait(module.node_count());
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    can_wait[id] = chain.link_of[id] != Chain::kUnanchored && node.origin.role == Role::kBackward;
    if (node.As<Accumulation>() != nullptr) continue;
    for (int operand : node.operands) can_wait[module.value(operand).node] = false;
  }
  return can_wait;
}

std::vector<LinkFacts> FactsOf(const Module& module, const Chain& chain) {
  const std::vector<bool> trains =
      Descendants(module, [&](const Node& node) { return IsTrained(module, node); });
  std::vector<LinkFacts> facts(chain.size());
  for (int link = 0; link < chain.size(); ++link) {
    const Node& node = module.node(chain.links[link]);
    AddOp(module, node, /*accumulates=*/false, facts[link].forward);
    for (const auto* values : {&node.operands, &node.results}) {
      for (int value : *values) {
        facts[link].has_gradient.push_back(trains[value] &&
                                           IsFloat(module.value(value).type.dtype));
      }
    }
    facts[link].is_saved.resize(facts[link].has_gradient.size());
    facts[link].is_remade = facts[link].is_saved_again = facts[link].is_saved;
  }
  const ByNode<bool> can_wait = WeightGradientNodes(module, chain);
  SavedValues saved(module, chain, facts);
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    const int link = chain.link_of[id];
    if (link == Chain::kUnanchored || node.origin.role == Role::kForward) continue;
    AddOp(module, node, can_wait[id],
          can_wait[id] ? facts[link].weight_gradient : facts[link].backward);
    for (int operand : node.operands) saved.Save(operand, link);
  }
  saved.MarkRemade();
  for (int link = 0; link < chain.size(); ++link) {
    facts[link].key = KeyOf(module, module.node(chain.links[link]), facts[link]);
  }
  return facts;
}

}  // namespace pipeshard
