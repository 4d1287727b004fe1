#include "pipeshard/compiler/describe.h"

#include <algorithm>
#include <map>

#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

std::string NameOfPart(const Module& module, const Node& node, const FactorRule::Part& part) {
  if (node.As<Attending>() != nullptr) return part.factor == 1 ? "key heads" : "heads";
  const FactorRule rule = node.op->Factors(module.TypesOf(node));
  if (node.As<RowStatistic>() != nullptr && !rule.PlaceOf(rule.results[0], part)) return "classes";
  if (!rule.PlaceOf(rule.results[0], part))
    return node.As<Gathering>() != nullptr ? "rows of the table" : "input features";
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (!IsPerMicrobatch(module, node.operands[i]) && rule.PlaceOf(rule.operands[i], part))
      return "output features";
  }
  const bool is_last = rule.PlaceOf(rule.results[0], part)->dim + 1 == std::ssize(rule.results[0]);
  return is_last && node.As<RowStatistic>() == nullptr ? "features" : "positions";
}

// "batch", "sequence", "key heads (8)" or "output features (4096)".
std::string NameOfSplit(const Module& module, const Chain& chain, int link,
                        const OptionFinder& finder, const AxisStrategy& strategy) {
  if (!strategy.part) return "";
  if (strategy.part == finder.BatchPart(link)) return "batch";
  const Node& node = module.node(chain.links[link]);
  if (finder.TouchesSequence(link, *strategy.part))
    return node.As<Attending>() != nullptr ? "sequence, gathering keys" : "sequence";
  std::string name = strategy.part == finder.ExpertPart(link)
                         ? "experts"
                         : NameOfPart(module, node, *strategy.part);
  if (finder.CountsHeads(link, *strategy.part) && node.As<Attending>() == nullptr)
    name = node.As<Product>() == nullptr ? "heads" : name + ", by heads";
  return absl::StrCat(name, " (", strategy.part->size, ")");
}

// Only the ops that have kernels of their own.
void AddShardings(const Module& module, const Chain& chain, Interval links,
                  const ShardedChain& sharding, const ShardingSearch& search, proto::Stage& stage) {
  std::map<std::string, proto::Stage::Sharding*> known;
  for (auto link = static_cast<int>(links.begin); link < links.end; ++link) {
    const Node& node = module.node(chain.links[link]);
    if (node.op->IsView() || node.As<PointwiseFunction>() != nullptr) continue;
    const std::string text = node.op->ToString();
    const Strategy& strategy = search.OptionOf(sharding, link).strategy;
    proto::Stage::Sharding entry;
    entry.set_op(text.substr(0, text.find('(')));
    for (size_t axis = 0; axis < sharding.axis_names.size(); ++axis)
      entry.add_splits(NameOfSplit(module, chain, link, search.finder(), strategy[axis]));
    proto::Stage::Sharding*& alike = known[entry.SerializeAsString()];
    if (alike == nullptr) {
      entry.set_example(node.origin.name);
      alike = &(*stage.add_shardings() = std::move(entry));
    }
    alike->set_count(alike->count() + 1);
  }
}

}  // namespace

void DescribePipeline(const Module& module, const Chain& chain, const Pipeline& pipeline,
                      const ShardingSearch& search, proto::Plan& plan) {
  plan.set_batch(pipeline.batch);
  plan.set_model_flops(search.ModelFlops());
  plan.set_microbatches(pipeline.shape.microbatches);
  plan.set_schedule(NameOf(pipeline.shape.schedule));
  for (const auto& [links, recomputed_end] : pipeline.stages) {
    const MeshId mesh = pipeline.shape.MeshOf(plan.stages_size());
    proto::Stage& stage = *plan.add_stages();
    stage.set_mesh(mesh.value());
    stage.set_first_op(module.node(chain.links[links.begin]).origin.name);
    stage.set_last_op(module.node(chain.links[links.end - 1]).origin.name);
    stage.set_first_layer(static_cast<int>(BlocksOf(chain, links).begin));
    stage.set_layers(static_cast<int>(BlocksOf(chain, links).size()));
    stage.set_recomputed_layers(
        static_cast<int>(BlocksOf(chain, {links.begin, recomputed_end}).size()));
    stage.set_state_sharding(NameOf(pipeline.meshes[mesh].setting().state));
    for (const std::string& name : pipeline.meshes[mesh].sharding->axis_names) stage.add_axes(name);
    AddShardings(module, chain, links, *pipeline.meshes[mesh].sharding, search, stage);
  }
}

}  // namespace pipeshard
