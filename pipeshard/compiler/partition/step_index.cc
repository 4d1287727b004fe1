#include "pipeshard/compiler/partition/step_index.h"

#include <algorithm>

#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/orthogonalize.h"
#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {

StepIndex::StepIndex(const Module& step, const Chain& links, const Pipeline& choices)
    : module(step),
      chain(links),
      pipeline(choices),
      from_weights(DependsOnWeights(step)),
      pass_of(step.node_count()),
      is_dropped(step.value_count()) {
  FindRounds();
  FindWorkOfOptimizers();
  FindPasses();
  FindLastingValues();
}

void StepIndex::FindRounds() {
  rounds.joins = pipeline.shape.joins;
  rounds.accumulates = std::ranges::any_of(module.tables().state, [](const StateEntry& state) {
    return state.description.kind() == proto::State::GRADIENT_SUM;
  });
  ByNode<int> rounds_before(module.node_count());
  std::vector<const Node*> late_sums;
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    for (int operand : node.operands) {
      rounds_before[id] = std::max(rounds_before[id], rounds_before[module.value(operand).node]);
    }
    if (node.As<Accumulation>() == nullptr) continue;
    if (IsQuantizing(module.producer(node.operands[0]))) {
      amax_of_term[node.operands[0]] = node.results[0];
    } else if (from_weights[node.results[0]] || !IsPerMicrobatch(module, node.operands[0])) {
      late_sums.push_back(&node);
    } else {
      round_of_sum[node.results[0]] = rounds_before[id]++;
      rounds.pipeline = std::max(rounds.pipeline, rounds_before[id]);
    }
  }
  for (const Node* sum : late_sums) {
    const bool is_norm = !IsPerMicrobatch(module, sum->operands[0]);
    round_of_sum[sum->results[0]] = is_norm ? rounds.norm() : rounds.pipeline;
    for (int term : sum->operands) {
      if (is_norm) {
        norm_term[module.node(module.producer(term).origin.forward_node).results[0]] = term;
      } else {
        sums_of_term.emplace(term, sum->results[0]);
      }
    }
  }
}

bool StepIndex::IsForwardSum(int sum) const {
  return std::ranges::all_of(module.producer(sum).operands, [&](int term) {
    return module.producer(term).origin.role == Role::kForward;
  });
}

void StepIndex::FindWorkOfOptimizers() {
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (node.As<Orthogonalizing>() != nullptr)
      orthogonalized[module.node(node.origin.forward_node).results[0]] = node.results[0];
    const auto* reduction = node.As<Reduction>();
    if (reduction == nullptr || reduction->kind != proto::Reduce::SUM_OF_SQUARES ||
        node.origin.role != Role::kOptimizer)
      continue;
    const int weight = module.node(node.origin.forward_node).results[0];
    if (norm_term.at(weight) != node.results[0]) tensor_norms.emplace(weight, node.results[0]);
  }
}

void StepIndex::FindPasses() {
  const bool splits = SplitsBackward(pipeline.shape.schedule);
  const ByNode<bool> can_wait = WeightGradientNodes(module, chain);
  std::map<RowTaskId, std::vector<NodeId>> nodes;
  for (const NodeId id : module.node_ids()) {
    if (chain.link_of[id] == Chain::kUnanchored) continue;
    Direction direction =
        splits && can_wait[id] ? Direction::kWeightGradient : Direction::kBackward;
    if (module.node(id).origin.role == Role::kForward) direction = Direction::kForward;
    pass_of[id] = {rounds.OfPass(direction), pipeline.StageOf(chain.link_of[id]), direction};
    nodes[pass_of[id]].push_back(id);
  }
  const auto add = [&](int stage, Direction direction) {
    const RowTaskId pass = {rounds.OfPass(direction), stage, direction};
    passes.emplace_back(pass, std::move(nodes[pass]));
  };
  for (int stage = 0; stage < pipeline.shape.stages; ++stage) add(stage, Direction::kForward);
  for (int stage = pipeline.shape.stages - 1; stage >= 0; --stage) {
    add(stage, Direction::kBackward);
    if (splits) add(stage, Direction::kWeightGradient);
  }
}

void StepIndex::FindLastingValues() {
  for (const StageChoice& stage : pipeline.stages) {
    for (int64_t link = stage.links.begin; link < stage.recomputed_end; ++link) {
      for (int result : module.node(chain.links[link]).results) is_dropped[result] = true;
    }
  }
  const auto layer_of = [&](NodeId node) {
    return std::ranges::upper_bound(chain.layers, chain.link_of[node]);
  };
  for (const auto& [pass, nodes] : passes) {
    for (const NodeId id : nodes) {
      for (int operand : module.node(id).operands) {
        if (!IsAnchored(operand)) continue;
        if (MeshOf(operand) != pipeline.shape.MeshOf(pass.stage)) leaving.insert(operand);
        if (pass.direction != Direction::kForward ||
            MeshOf(operand) != pipeline.shape.MeshOf(pass.stage))
          continue;
        if (PassOf(operand) != pass || layer_of(module.value(operand).node) != layer_of(id))
          is_dropped[operand] = false;
      }
    }
  }
}

}  // namespace pipeshard
