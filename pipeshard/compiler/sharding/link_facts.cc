#include "pipeshard/compiler/sharding/link_facts.h"

#include <algorithm>
#include <set>

#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/plan/cost/kernel_cost.h"

namespace pipeshard {
namespace {

bool IsPointwise(const Node& node) { return node.As<PointwiseFunction>() != nullptr; }

void AddWork(const Module& module, const Node& node, Work& work) {
  const OpTypes types = module.TypesOf(node);
  const Cost cost = node.op->CostOf(types);
  work.flops += cost.flops;
  double elements = 0;
  for (const auto* tensors : {&types.operands, &types.results}) {
    for (const TensorType& type : *tensors) {
      if (node.As<Product>() != nullptr) continue;
      work.bytes += cost.memory_passes * static_cast<double>(type.bytes());
      elements += static_cast<double>(NumElements(type.shape));
    }
  }
  // Norms, softmax and their like do about this much for each element that they read or write.
  constexpr double kOperationsPerElement = 2;
  work.operations += IsPointwise(node)
                         ? OperationsOf(node.As<PointwiseFunction>()->function) *
                               static_cast<double>(NumElements(types.results[0].shape))
                         : kOperationsPerElement * cost.memory_passes * elements;
  constexpr double kFusedShare = 0.25;
  if (!node.op->IsView()) work.kernels += IsPointwise(node) ? kFusedShare : 1;
}

// Follows lowering: a view has no memory, and a pointwise value has some only if another kind of op
// reads it. The backward pass computes the others again from their operands.
class SavedValues {
 public:
  SavedValues(const Module& module, const Chain& chain, std::vector<LinkFacts>& facts)
      : module_(module), chain_(chain), facts_(facts), is_stored_(module.value_count()) {
    for (int id : chain.links) {
      const Node& node = module.node(id);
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
      if (!IsForward(memory) || !seen_.insert(memory).second) continue;
      const int maker = chain_.link_of[module_.value(memory).node];
      if (!is_stored_[memory]) {
        for (int operand : module_.producer(memory).operands) open.emplace_back(operand, maker);
      } else if (module_.value(next).type.bytes() != module_.value(memory).type.bytes() ||
                 !Mark(link, next)) {
        Mark(maker, memory);
      }
    }
  }

 private:
  bool IsForward(int value) const {
    return chain_.link_of[module_.value(value).node] != Chain::kUnanchored &&
           module_.producer(value).origin.role == Role::kForward;
  }

  int MemoryOf(int value) const {
    while (IsForward(value) && module_.producer(value).op->IsView())
      value = module_.producer(value).operands[0];
    return value;
  }

  bool Mark(int link, int value) {
    std::vector<int> tensors = module_.node(chain_.links[link]).operands;
    std::ranges::copy(module_.node(chain_.links[link]).results, std::back_inserter(tensors));
    const auto at = std::ranges::find(tensors, value);
    if (at != tensors.end()) facts_[link].is_saved[at - tensors.begin()] = true;
    return at != tensors.end();
  }

  const Module& module_;
  const Chain& chain_;
  std::vector<LinkFacts>& facts_;
  std::vector<bool> is_stored_;
  std::set<int> seen_;
};

std::string KeyOf(const Module& module, const Node& node, const LinkFacts& facts) {
  std::string key = node.op->ToString();
  for (const auto* values : {&node.operands, &node.results}) {
    for (int value : *values) {
      absl::StrAppend(&key, module.value(value).type.ToString(),
                      module.value(value).layout.ToString());
    }
  }
  for (const Work& work : {facts.backward, facts.weight_gradient}) {
    absl::StrAppend(&key, "|", work.flops, ",", work.operations, ",", work.bytes, ",",
                    work.kernels);
  }
  for (size_t i = 0; i < facts.is_saved.size(); ++i) {
    absl::StrAppend(&key, facts.has_gradient[i] ? "g" : "-", facts.is_saved[i] ? "s" : "-");
  }
  return key;
}

}  // namespace

std::vector<bool> WeightGradientNodes(const Module& module, const Chain& chain) {
  std::vector<bool> can_wait(module.node_count());
  for (int id = 0; id < module.node_count(); ++id) {
    const Node& node = module.node(id);
    can_wait[id] = chain.link_of[id] != Chain::kUnanchored && node.origin.role == Role::kBackward;
    if (node.As<Accumulation>() != nullptr) continue;
    for (int operand : node.operands) can_wait[module.value(operand).node] = false;
  }
  return can_wait;
}

std::vector<LinkFacts> FactsOf(const Module& module, const Chain& chain) {
  const std::vector<bool> trains = Descendants(module, [&](const Node& node) {
    const auto* state = node.As<StateSource>();
    return state != nullptr && IsWeight(module, node) &&
           module.tables().state[state->index].updated >= 0;
  });
  std::vector<LinkFacts> facts(chain.size());
  for (int link = 0; link < chain.size(); ++link) {
    const Node& node = module.node(chain.links[link]);
    AddWork(module, node, facts[link].forward);
    for (const auto* values : {&node.operands, &node.results}) {
      for (int value : *values) {
        facts[link].has_gradient.push_back(trains[value] &&
                                           IsFloat(module.value(value).type.dtype));
      }
    }
    facts[link].is_saved.resize(facts[link].has_gradient.size());
  }
  const std::vector<bool> can_wait = WeightGradientNodes(module, chain);
  SavedValues saved(module, chain, facts);
  for (int id = 0; id < module.node_count(); ++id) {
    const Node& node = module.node(id);
    const int link = chain.link_of[id];
    if (link == Chain::kUnanchored || node.origin.role == Role::kForward) continue;
    AddWork(module, node, can_wait[id] ? facts[link].weight_gradient : facts[link].backward);
    for (int operand : node.operands) saved.Save(operand, link);
  }
  for (int link = 0; link < chain.size(); ++link) {
    facts[link].key = KeyOf(module, module.node(chain.links[link]), facts[link]);
  }
  return facts;
}

}  // namespace pipeshard
