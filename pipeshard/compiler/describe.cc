#include "pipeshard/compiler/describe.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// "batch", "output features (4096)", "activation dimension (32)" or "summed dimension (4096)".
std::string NameOfSplit(const Module& module, const Node& node, const AxisStrategy& strategy) {
  if (!strategy.part) return "";
  const FactorRule rule = node.op->Factors(module.TypesOf(node));
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const AxisLayout time = module.value(node.operands[i]).layout.axis(0);
    if (FactorOf(time) != nullptr &&
        rule.PartAt(rule.operands[i], *FactorOf(time)) == strategy.part)
      return "batch";
  }
  std::string name = "summed dimension";
  if (rule.PlaceOf(rule.results[0], *strategy.part)) {
    bool splits_weights = false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      splits_weights |= !IsPerMicrobatch(module, node.operands[i]) &&
                        rule.PlaceOf(rule.operands[i], *strategy.part);
    }
    name = splits_weights ? "output features" : "activation dimension";
  }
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
    entry.set_rows(NameOfSplit(module, node, strategy[0]));
    entry.set_columns(NameOfSplit(module, node, strategy[1]));
    proto::Stage::Sharding*& alike = known[entry.SerializeAsString()];
    if (alike == nullptr) {
      entry.set_example(node.origin.name);
      alike = &(*stage.add_shardings() = std::move(entry));
    }
    alike->set_count(alike->count() + 1);
  }
}

std::string MemoryByKind(const proto::Mesh& mesh) {
  constexpr std::array kNames = {"weights and optimizer state",
                                 "gradients and copies of weights",
                                 "inputs",
                                 "saved activations",
                                 "temporary values",
                                 "outputs"};
  std::vector<std::pair<int64_t, const char*>> kinds;
  for (const char* name : kNames) kinds.emplace_back(0, name);
  kinds[proto::Buffer::TEMPORARY].first = mesh.scratch_bytes();
  for (const proto::Buffer& buffer : mesh.buffers()) kinds[buffer.kind()].first += buffer.bytes();
  kinds.emplace_back(mesh.communicator_bytes(), "NCCL's buffers");
  std::ranges::stable_sort(kinds, std::greater(), &std::pair<int64_t, const char*>::first);
  std::erase_if(kinds, [](const auto& kind) { return kind.first == 0; });
  return absl::StrJoin(kinds, ", ", [](std::string* text, const auto& kind) {
    absl::StrAppend(text, FormatBytes(kind.first), " of ", kind.second);
  });
}

std::vector<std::string> Remedies(const proto::Plan& plan, double fullness,
                                  const Parallelism& given) {
  std::vector<std::string> remedies;
  const bool trains = !plan.optimizer().empty();
  if (trains && given.recompute == Recompute::kNone)
    remedies.emplace_back("allowing recomputation");
  if (given.sharding && given.sharding != Sharding::kZero3)
    remedies.emplace_back("leaving the sharding to the planner");
  if (given.microbatches && *given.microbatches < plan.batch())
    remedies.emplace_back("more microbatches");
  if (given.schedule && given.schedule != Schedule::k1F1B)
    remedies.emplace_back("the 1f1b schedule");
  if (given.stages || !given.meshes.empty())
    remedies.emplace_back("leaving the stages to the planner");
  int64_t devices = 0;
  for (const proto::Mesh& mesh : plan.meshes()) devices += mesh.devices_size();
  const int64_t needed = SaturateToInt64(std::ceil(static_cast<double>(devices) * fullness));
  if (needed <= VirtualMesh::kMaxDevices && given.meshes.empty() &&
      given.sharding != Sharding::kData)
    remedies.push_back(absl::StrCat("more devices (at least ", needed, ")"));
  remedies.emplace_back("devices with more memory");
  if (plan.precision() == NameOf(Precision::kFloat32))
    remedies.emplace_back("bf16, which halves the activations");
  if (!trains) return remedies;
  if (plan.optimizer() != NameOf(Sgd{})) remedies.emplace_back("sgd, which keeps no state");
  remedies.emplace_back("freezing weights");
  return remedies;
}

}  // namespace

void DescribePipeline(const Module& module, const Chain& chain, const Pipeline& pipeline,
                      const ShardingSearch& search, proto::Plan& plan) {
  plan.set_batch(pipeline.batch);
  plan.set_microbatches(pipeline.shape.microbatches);
  plan.set_schedule(NameOf(pipeline.shape.schedule));
  for (const auto& [links, recomputed_end] : pipeline.stages) {
    const MeshId mesh = pipeline.shape.MeshOf(plan.stages_size());
    proto::Stage& stage = *plan.add_stages();
    stage.set_mesh(mesh.value());
    stage.set_first_op(module.node(chain.links[links.begin]).origin.name);
    stage.set_last_op(module.node(chain.links[links.end - 1]).origin.name);
    stage.set_first_layer(static_cast<int>(LayersOf(chain, links).begin));
    stage.set_layers(static_cast<int>(LayersOf(chain, links).size()));
    stage.set_recomputed_layers(
        static_cast<int>(LayersOf(chain, {links.begin, recomputed_end}).size()));
    stage.set_state_sharding(NameOf(pipeline.meshes[mesh].setting().state));
    AddShardings(module, chain, links, *pipeline.meshes[mesh].sharding, search, stage);
  }
}

double FullnessOf(const proto::Mesh& mesh) {
  if (mesh.memory_bytes() == 0) return 0;
  return static_cast<double>(DeviceBytes(mesh)) / static_cast<double>(mesh.memory_bytes());
}

absl::Status NothingFits(const proto::Plan& leanest, const std::string& description,
                         const Parallelism& given) {
  const proto::Mesh& fullest = *std::ranges::max_element(leanest.meshes(), {}, FullnessOf);
  return InvalidArgument(
      "no plan fits in memory. With the leanest that was tried (", description, "), device ",
      fullest.devices(0), " needs ", FormatBytes(DeviceBytes(fullest)), ", which is ",
      FormatBytes(DeviceBytes(fullest) - fullest.memory_bytes()), " more than its ",
      FormatBytes(fullest.memory_bytes()), ": ", MemoryByKind(fullest),
      ". These would help: ", absl::StrJoin(Remedies(leanest, FullnessOf(fullest), given), "; "));
}

}  // namespace pipeshard
