#include "pipeshard/compiler/passes/placement.h"

#include <algorithm>
#include <tuple>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/dependence.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

constexpr int kNoStage = -1;
// More buckets overlap better, and fewer pay less latency.
constexpr int64_t kMostBuckets = 8;
constexpr int64_t kLeastBucketBytes = int64_t{256} << 10;

class Placer {
 public:
  Placer(const Module& module, const Chain& chain, const std::vector<Interval>& links)
      : module_(module), stage_of_(module.node_count(), kNoStage), anchored_(links.size()) {
    for (int id = 0; id < module.node_count(); ++id) {
      if (chain.link_of[id] == Chain::kUnanchored) continue;
      const auto run = std::ranges::upper_bound(links, chain.link_of[id], {}, &Interval::end);
      stage_of_[id] = static_cast<int>(run - links.begin());
      anchored_[stage_of_[id]].push_back(id);
    }
    FindRounds();
    const StageContents empty = {
        .once = std::vector<TaskContents>(placement_.update_round() + 1),
        .per_microbatch = std::vector<TaskContents>(placement_.pipeline_round + 2)};
    placement_.stages.assign(links.size(), empty);
  }

  Placement Run() && {
    for (const auto& [sum, round] : round_of_) {
      if (round == placement_.pipeline_round) PlacePipelineTerms(sum);
    }
    for (stage_ = 0; stage_ < std::ssize(placement_.stages); ++stage_) PlaceStage();
    GroupSums();
    for (const auto& [ends, values] : crossings_) {
      const auto [source, direction, target] = ends;
      placement_.crossings.push_back({source, direction, target, {values.begin(), values.end()}});
    }
    return std::move(placement_);
  }

 private:
  int NodeOf(int value) const { return module_.value(value).node; }
  StageContents& contents() { return placement_.stages[stage_]; }
  bool IsLastStage() const { return stage_ + 1 == std::ssize(placement_.stages); }
  // Each stage that needs a weight-free sum computes all of it.
  bool IsLocal(int sum) const { return round_of_.at(sum) < placement_.pipeline_round; }

  Direction DirectionOf(int node) const {
    return module_.node(node).origin.role == Role::kForward ? Direction::kForward
                                                            : Direction::kBackward;
  }

  void FindRounds() {
    const std::vector<bool> from_weights = DependsOnWeights(module_);
    std::vector<int> rounds_before(module_.node_count());
    std::vector<int> late_sums;
    for (int id = 0; id < module_.node_count(); ++id) {
      const Node& node = module_.node(id);
      for (int operand : node.operands) {
        rounds_before[id] = std::max(rounds_before[id], rounds_before[NodeOf(operand)]);
      }
      if (node.As<Accumulation>() == nullptr) continue;
      if (from_weights[node.results[0]] || !IsPerMicrobatch(module_, node.operands[0])) {
        late_sums.push_back(node.results[0]);
      } else {
        round_of_[node.results[0]] = rounds_before[id]++;
        placement_.pipeline_round = std::max(placement_.pipeline_round, rounds_before[id]);
      }
    }
    for (int sum : late_sums) {
      round_of_[sum] = IsPerMicrobatch(module_, module_.producer(sum).operands[0])
                           ? placement_.pipeline_round
                           : placement_.norm_round();
    }
  }

  void PlacePipelineTerms(int sum) {
    const std::vector<int>& terms = module_.producer(sum).operands;
    int last = 0;
    for (int term : terms) last = std::max(last, stage_of_[NodeOf(term)]);
    for (int term : terms) {
      const bool anchored = stage_of_[NodeOf(term)] != kNoStage;
      const int stage = anchored ? stage_of_[NodeOf(term)] : last;
      const int task =
          placement_.TaskOf(anchored ? DirectionOf(NodeOf(term)) : Direction::kBackward);
      placement_.stages[stage].per_microbatch[task].terms.emplace(term, sum);
      members_[sum].insert(stage);
    }
  }

  // Every node that the stage runs or reads. A stage that holds state also updates it, so the
  // copies of a tied weight stay equal without being sent.
  std::set<int> NeededNodes() {
    std::vector<int> open = anchored_[stage_];
    for (const auto& [term, sum] : contents().per_microbatch.back().terms) {
      open.push_back(NodeOf(term));
    }
    std::set<int> needed;
    Close(open, needed);
    if (!IsLastStage()) return needed;
    open.clear();
    for (const OutputEntry& output : module_.tables().outputs) open.push_back(NodeOf(output.value));
    for (const StateEntry& state : module_.tables().state) {
      const bool needs_a_home = state.initial >= 0 || state.updated >= 0;
      if (needs_a_home && !held_.contains(NodeOf(state.value))) open.push_back(NodeOf(state.value));
    }
    Close(open, needed);
    return needed;
  }

  void Close(std::vector<int> open, std::set<int>& needed) const {
    while (!open.empty()) {
      const int id = open.back();
      open.pop_back();
      if ((stage_of_[id] != kNoStage && stage_of_[id] != stage_) || !needed.insert(id).second) {
        continue;
      }
      const Node& node = module_.node(id);
      if (node.As<Accumulation>() != nullptr && !IsLocal(node.results[0])) continue;
      for (int operand : node.operands) open.push_back(NodeOf(operand));
      const auto* state = node.As<StateSource>();
      const int updated = state == nullptr ? -1 : module_.tables().state[state->index].updated;
      if (updated >= 0) open.push_back(NodeOf(updated));
    }
  }

  void PlaceStage() {
    const std::set<int> needed = NeededNodes();
    PlaceNormTerms(needed);
    for (int id : needed) NoteSource(id);
    round_of_node_.clear();
    for (int round = 0; round < placement_.pipeline_round; ++round) {
      Pull(TermNodes(contents().per_microbatch[round]), round, round);
    }
    for (Direction direction : {Direction::kForward, Direction::kBackward}) {
      std::vector<int> roots = TermNodes(contents().per_microbatch[placement_.TaskOf(direction)]);
      std::ranges::copy_if(anchored_[stage_], std::back_inserter(roots),
                           [&](int id) { return DirectionOf(id) == direction; });
      Pull(roots, placement_.pipeline_round, placement_.TaskOf(direction));
    }
    // All that reads the weights of this step runs before the update changes them.
    std::vector<int> before_update = TermNodes(contents().once[placement_.norm_round()]);
    std::vector<int> update;
    for (int id : needed) {
      const Node& node = module_.node(id);
      if (IsPerMicrobatch(module_, node.results[0])) continue;
      (node.origin.role == Role::kOptimizer ? update : before_update).push_back(id);
    }
    Pull(before_update, placement_.norm_round());
    Pull(update, placement_.update_round());
    PlaceFirstValues();
  }

  // A weight counts in the norm on the first stage that holds it.
  void PlaceNormTerms(const std::set<int>& needed) {
    for (const auto& [sum, round] : round_of_) {
      if (round != placement_.norm_round()) continue;
      for (int term : module_.producer(sum).operands) {
        const int weight = module_.producer(term).origin.forward_node;
        if (!needed.contains(weight) || held_.contains(weight)) continue;
        contents().once[round].terms.emplace(term, sum);
      }
    }
  }

  void NoteSource(int id) {
    const Node& node = module_.node(id);
    if (const auto* state = node.As<StateSource>()) {
      contents().state.push_back(state->index);
      held_.insert(id);
    }
    if (node.As<Accumulation>() == nullptr) return;
    const int sum = node.results[0];
    members_[sum].insert(stage_);
    if (!IsLocal(sum)) return;
    for (int term : node.operands)
      contents().per_microbatch[round_of_[sum]].terms.emplace(term, sum);
  }

  std::vector<int> TermNodes(const TaskContents& task) const {
    std::vector<int> nodes;
    for (const auto& [term, sum] : task.terms) nodes.push_back(NodeOf(term));
    return nodes;
  }

  // Puts what `open` needs, and no earlier task has, into a round's tasks.
  void Pull(std::vector<int> open, int round, int task = -1) {
    while (!open.empty()) {
      const int id = open.back();
      open.pop_back();
      const Node& node = module_.node(id);
      const bool has_rows = IsPerMicrobatch(module_, node.results[0]);
      if (IsSource(node) || !(has_rows ? AddForRows(id, task) : AddOnce(id, round))) continue;
      for (int operand : node.operands) {
        const int producer = NodeOf(operand);
        if (stage_of_[producer] != kNoStage && stage_of_[producer] != stage_) {
          crossings_[{stage_of_[producer], DirectionOf(producer), stage_}].insert(operand);
          continue;
        }
        open.push_back(producer);
        if (IsPerMicrobatch(module_, operand) || IsSource(module_.node(producer))) continue;
        const auto known = round_of_node_.find(producer);
        const int made_in = known == round_of_node_.end() ? round : known->second;
        if (has_rows || made_in != round) contents().once[made_in].kept.insert(operand);
      }
    }
  }

  bool AddOnce(int node, int round) {
    return round_of_node_.emplace(node, round).second &&
           contents().once[round].nodes.insert(node).second;
  }

  // Only the backward task reads what another task for its microbatch has made.
  bool AddForRows(int node, int task) {
    std::vector<TaskContents>& tasks = contents().per_microbatch;
    const bool inherited =
        task == placement_.TaskOf(Direction::kBackward) && tasks[task - 1].nodes.contains(node);
    return !inherited && tasks[task].nodes.insert(node).second;
  }

  void PlaceFirstValues() {
    std::vector<int> roots;
    for (int index : contents().state) {
      const int initial = module_.tables().state[index].initial;
      if (initial >= 0) roots.push_back(NodeOf(initial));
    }
    std::set<int>& nodes = contents().create_state.nodes;
    Close(roots, nodes);
    std::erase_if(nodes, [&](int id) { return IsSource(module_.node(id)); });
  }

  void GroupSums() {
    // Within a round, the sums inside one mesh come first, since they wait for no other stage.
    std::map<std::tuple<int, size_t, std::vector<int>>, std::vector<int>> groups;
    for (const auto& [sum, stages] : members_) {
      const int round = round_of_.at(sum);
      if (IsLocal(sum)) {
        for (int stage : stages) groups[{round, 1, {stage}}].push_back(sum);
      } else {
        groups[{round, stages.size(), {stages.begin(), stages.end()}}].push_back(sum);
      }
    }
    for (const auto& [key, values] : groups) {
      const auto& [round, size, stages] = key;
      if (round == placement_.pipeline_round && size == 1) {
        AddBuckets(stages[0], values);
      } else {
        placement_.sums.push_back({round, stages, false, values});
      }
    }
  }

  void AddBuckets(int stage, std::vector<int> sums) {
    std::ranges::sort(sums, {}, [&](int sum) {
      return std::pair(std::ranges::max(module_.producer(sum).operands), sum);
    });
    int64_t total = 0;
    for (int sum : sums) total += module_.value(sum).type.bytes();
    int64_t room = 0;
    for (int sum : sums) {
      if (room <= 0) {
        placement_.sums.push_back({placement_.pipeline_round, {stage}, true});
        room = std::max(total / kMostBuckets, kLeastBucketBytes);
      }
      placement_.sums.back().values.push_back(sum);
      room -= module_.value(sum).type.bytes();
    }
  }

  const Module& module_;
  Placement placement_;
  std::vector<int> stage_of_;               // By node.
  std::vector<std::vector<int>> anchored_;  // By stage.
  std::map<int, int> round_of_;             // By accumulation.
  std::map<int, std::set<int>> members_;    // The stages that add to or read an accumulation.
  std::map<std::tuple<int, Direction, int>, std::set<int>> crossings_;
  std::set<int> held_;  // The state nodes of the stages so far.

  int stage_ = 0;
  std::map<int, int> round_of_node_;  // For the replicated nodes of this stage.
};

}  // namespace

Placement Place(const Module& module, const Chain& chain, const std::vector<Interval>& links) {
  return Placer(module, chain, links).Run();
}

}  // namespace pipeshard
