// Along an expert axis, tokens come to the experts, stay for their interior, and go back.
#include <algorithm>

#include "pipeshard/compiler/partition/mesh_partitioner.h"

namespace pipeshard {
namespace {

bool MixesCpusAndGpus(const Cluster& cluster) {
  return std::ranges::any_of(cluster.device_of_host, [&](const DeviceSpec& device) {
    return device.is_cpu() != cluster.DeviceOf(0).is_cpu();
  });
}

}  // namespace

int MeshPartitioner::RunAmongExperts(const Node& node, const FactorRule& rule, Strategy strategy) {
  const MeshAxes axes = setting_.grid.ExpertAxes();
  const auto* routing = node.As<Routing>();
  const auto part = routing == nullptr ? std::nullopt : ExpertPartOf(rule);
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (HasAxis(axes, axis)) strategy[axis] = {part};
  }
  const std::vector<bool>& is_inside = index_.chain.interior.values;
  const int choices = part ? Get(node.operands[2], OperandLayout(rule, strategy, 2)) : -1;
  std::vector<int> operands;
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    const int value = node.operands[i];
    const MeshLayout layout = OperandLayout(rule, strategy, i);
    if (is_inside[value]) {
      operands.push_back(Get(value, With(layout, axes, Partial{})));
    } else if (part && i < (routing->gives_matrices ? 2 : 1)) {
      operands.push_back(GetForExperts(value, layout, choices, part->size));
    } else {
      operands.push_back(Get(value, layout));
    }
  }
  const int result = node.results[0];
  const MeshLayout layout = ResultLayout(rule, strategy, 0);
  if (!part || is_inside[result])
    return Append(node, std::move(operands), {With(layout, axes, Partial{})})[0];
  const int made = Append(node, std::move(operands), {layout})[0];
  if (routing->gives_matrices) return made;
  const std::optional<MeshLayout> home = ExchangedLayout(result, layout, choices);
  return home ? Exchange(made, choices, part->size, *home) : made;
}

// For rows that the experts have in that layout: the one in which each device has its own tokens,
// if an all-to-all is the faster way between the two.
std::optional<MeshLayout> MeshPartitioner::ExchangedLayout(int value, const MeshLayout& layout,
                                                           int choices) const {
  const MeshAxes axes = setting_.grid.ExpertAxes();
  const AxisLayout rows = module_.value(value).layout.axis(0);
  const Cluster& cluster = index_.pipeline.meshes[mesh_].devices.cluster();
  if (FactorOf(rows) == nullptr || FactorOf(rows)->dim != 0 || !index_.IsAnchored(value) ||
      builder_.info(choices).layout.axis(0) != rows || !AreCoherent({rows}, layout) ||
      MixesCpusAndGpus(cluster)) {
    return std::nullopt;
  }
  const MeshLayout home = With(layout, axes, rows);
  const Pricer pricer(module_, {}, setting_);
  const std::vector<PathStep> path =
      CostlySteps(ReshardPath(home, With(layout, axes, Replicated{})).value());
  const int64_t slots = builder_.info(choices).type.shape[1];
  if (!pricer.ExchangesTokens(path, pricer.Bytes(value, {}), slots)) return std::nullopt;
  return home;
}

int MeshPartitioner::Exchange(int rows, int choices, int64_t experts, const MeshLayout& layout) {
  const int axis = OutermostAxis(setting_.grid.ExpertAxes());
  const AxisLayout tokens = builder_.info(rows).layout.axis(0);
  return builder_.Append(ExchangeOpOf({axis, setting_.shape()[axis], *FactorOf(tokens), experts,
                                       /*returns=*/layout[axis] == tokens}),
                         {rows, choices}, builder_.info(rows), layout);
}

// What an exchange gives lacks rows, so it is kept apart from the value's own versions.
int MeshPartitioner::GetForExperts(int value, const MeshLayout& layout, int choices,
                                   int64_t experts) {
  const int key = -1 - value;
  for (const Version& version : VersionsOf(key)) {
    const Node& exchange = step_.module.producer(version.value);
    if (builder_.LayoutOf(version.value) == layout && exchange.operands[1] == choices &&
        exchange.As<TokenExchange>()->experts == experts) {
      return version.value;
    }
  }
  const std::optional<MeshLayout> home = ExchangedLayout(value, layout, choices);
  if (!home || FindExact(value, layout)) return Get(value, layout);
  const int rows = Get(value, *home);
  return RememberAs(key, value, Exchange(rows, choices, experts, layout));
}

}  // namespace pipeshard
