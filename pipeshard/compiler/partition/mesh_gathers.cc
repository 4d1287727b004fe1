// The part of MeshPartitioner that gathers sharded weights, ahead of the ops that need them.
#include "pipeshard/compiler/partition/mesh_partitioner.h"

namespace pipeshard {
namespace {

// Through any views.
bool IsCastOfState(const Module& module, int value) {
  const Node* node = &module.producer(value);
  const auto is_cast = [&] {
    const auto* pointwise = node->As<PointwiseFunction>();
    return pointwise != nullptr && pointwise->function == proto::FN_CAST;
  };
  bool has_cast = false;
  for (; node->op->IsView() || is_cast(); node = &module.producer(node->operands[0]))
    has_cast |= is_cast();
  return has_cast && node->As<StateSource>() != nullptr;
}

}  // namespace

int MeshPartitioner::GatherInPass(int value, const MeshLayout& home, const MeshLayout& layout) {
  const int gathered =
      builder_.ReshardBeside(GetOnce(value, home), layout, Resharding::Kind::kAllGather);
  (*context_.passing)[value].push_back({gathered, context_.round});
  return gathered;
}

// The tasks that run once do not see the result, since the pipeline's own comes before it.
int MeshPartitioner::GatherOnce(int value, const MeshLayout& home, const MeshLayout& layout) {
  if (const auto known = gathered_.find({value, layout}); known != gathered_.end())
    return known->second;
  const int task = context_.row_task;
  const Enter enter(*this, context_.round);
  if (const std::optional<int> known = FindExact(value, layout)) return *known;
  if (context_.round != index_.rounds.pipeline)
    return Remember(value, builder_.Reshard(Get(value, home), layout));
  if (!IsCastOfState(module_, value)) Get(value, home);
  WeightGather& gather = step_.gathers.emplace_back();
  gather.task = task;
  gather.nodes = static_cast<int>(step_.row_tasks[task].contents.nodes.size());
  // A cast that is made here lasts only until its gather.
  Versions own;
  const Enter gathering(*this, {context_.round, -1, &own, &once_}, {&gather.contents});
  return gathered_[{value, layout}] = gather.value = builder_.Reshard(Get(value, home), layout);
}

// Each gather takes the place of an earlier one. That leaves all devices with one order of
// collectives, whatever kernels their tiles need.
void MeshPartitioner::PrefetchWeights(std::vector<NodeId>& nodes) const {
  constexpr size_t kWeightsAhead = 2;
  std::vector<size_t> places;
  std::vector<NodeId> gathers;
  for (size_t place = 0; place < nodes.size(); ++place) {
    const auto* change = step_.module.node(nodes[place]).As<Resharding>();
    if (change == nullptr || !change->runs_beside || change->kind != Resharding::Kind::kAllGather)
      continue;
    places.push_back(place);
    gathers.push_back(nodes[place]);
  }
  const size_t at_start = std::min(kWeightsAhead, gathers.size());
  std::vector<NodeId> moved(gathers.begin(), gathers.begin() + static_cast<int64_t>(at_start));
  for (size_t place = 0, met = 0; place < nodes.size(); ++place) {
    if (met == places.size() || places[met] != place) {
      moved.push_back(nodes[place]);
    } else if (const size_t ahead = met++ + kWeightsAhead; ahead < gathers.size()) {
      moved.push_back(gathers[ahead]);
    }
  }
  nodes = std::move(moved);
}

}  // namespace pipeshard
