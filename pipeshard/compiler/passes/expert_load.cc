#include "pipeshard/compiler/passes/expert_load.h"

#include <map>
#include <set>

#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

Value CountSlots(Value choices, int64_t experts) {
  const int64_t slots = NumElements(choices.shape());
  return Reshape(CountPlaces(Reshape(choices, {1, slots}), experts), {experts});
}

}  // namespace

absl::StatusOr<std::vector<OutputEntry>> CountExpertLoad(Module& module) {
  std::map<std::string, Value> loads;
  std::set<int> counted;
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (node.As<Routing>() == nullptr || !counted.insert(node.operands[2]).second) continue;
    std::string name = node.origin.name.substr(0, node.origin.name.find('/'));
    module.set_origin({.name = name});
    const Value counts =
        CountSlots(module.Handle(node.operands[2]), module.Handle(node.operands[1]).dim(0));
    while (loads.contains(name) && loads[name].shape() != counts.shape()) name += "'";
    Value& load = loads[name];
    load = load.valid() ? load + counts : counts;
  }
  if (loads.empty())
    return InvalidArgument("cannot report the load of the experts: the model has no mixture");
  std::vector<OutputEntry> outputs;
  for (const auto& [name, load] : loads) {
    module.set_origin({name, Role::kOptimizer});
    for (int64_t expert = 0; expert < load.dim(0); ++expert) {
      outputs.push_back({absl::StrCat(kLoadFetchPrefix, name, " ", expert),
                         Module::IdOf(CopyOf(Reshape(Slice(load, 0, expert, expert + 1), {})))});
    }
  }
  return outputs;
}

}  // namespace pipeshard
