#include "pipeshard/compiler/partition/mesh_partitioner.h"

#include <algorithm>

#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/sharding/propagation.h"
#include "pipeshard/plan/cost/link_cost.h"

namespace pipeshard {
namespace {

// Roughly what it takes to get from one layout to another: a collective is worse than any slice.
int Effort(const MeshLayout& from, const MeshLayout& to) {
  constexpr int kImpossible = 1000;
  const auto path = ReshardPath(from, to);
  if (!path) return kImpossible;
  int effort = 0;
  for (const ReshardStep& step : *path) {
    effort += step.change.kind == Resharding::Kind::kTakeTile ? 1 : 4;
    if (step.change.kind == Resharding::Kind::kAllReduce) effort += 4;
  }
  return effort;
}

}  // namespace

MeshPartitioner::MeshPartitioner(Shared& shared, MeshId mesh)
    : shared_(shared),
      index_(shared.index),
      module_(index_.module),
      mesh_(mesh),
      setting_(index_.pipeline.meshes[mesh].setting()),
      step_(shared.result.meshes.emplace_back()),
      builder_(step_.module, setting_.shape()) {
  step_.once.resize(index_.rounds.update() + 1);
  for (const StateEntry& state : module_.tables().state) {
    const proto::Location* home = LocationOn(state.description, mesh);
    if (home != nullptr) MakeSource(state.value, MeshLayoutOf(*home));
  }
}

int MeshPartitioner::AddRowTask(const RowTaskId& id) {
  const auto known = std::ranges::find(step_.row_tasks, id, &RowTask::id);
  const auto index = static_cast<int>(known - step_.row_tasks.begin());
  if (known == step_.row_tasks.end()) step_.row_tasks.push_back({id});
  return index;
}

void MeshPartitioner::WritePass(const RowTaskId& pass, const std::vector<NodeId>& nodes) {
  const int task = AddRowTask(pass);
  // A weight-gradient pass may run at any later time, so no other pass may read what it makes.
  Versions own_copy = pass.direction == Direction::kWeightGradient ? saved_ : Versions();
  Versions passing;
  const Enter enter(*this,
                    {pass.round, task,
                     pass.direction == Direction::kWeightGradient ? &own_copy : &saved_, &passing},
                    {&step_.row_tasks[task].contents});
  for (const NodeId id : nodes) {
    RunAnchored(id);
    for (int result : module_.node(id).results) {
      const auto [first, last] = index_.sums_of_term.equal_range(result);
      for (auto entry = first; entry != last; ++entry) AddTerm(result, entry->second);
      Yield(result);
      if (!index_.leaving.contains(result)) continue;
      sent_[result] = Get(result, Completed(builder_.LayoutOf(VersionsOf(result)[0].value)));
      builder_.Send(sent_[result]);
    }
  }
  if (pass.stage + 1 == index_.pipeline.shape.stages) AddUnanchoredTerms(pass.direction);
  PrefetchWeights(step_.row_tasks[task].contents.nodes);
}

// If the value is an output of inference, it leaves the devices in whole rows.
void MeshPartitioner::Yield(int value) {
  const std::vector<OutputEntry>& outputs = module_.tables().outputs;
  for (int output = 0; output < std::ssize(outputs) && !index_.trains(); ++output) {
    if (outputs[output].value != value) continue;
    const AxisLayout time = module_.value(value).layout.axis(0);
    MeshLayout layout = index_.IsAnchored(value)
                            ? Completed(builder_.LayoutOf(VersionsOf(value)[0].value))
                            : MeshLayout();
    std::ranges::replace_if(
        layout, [&](const AxisLayout& axis) { return axis != time; }, Replicated{});
    step_.yields.push_back({output, Get(value, layout)});
    builder_.Send(step_.yields.back().value);
  }
}

void MeshPartitioner::RunAnchored(NodeId id) {
  const Node& node = module_.node(id);
  const FactorRule rule = node.op->Factors(module_.TypesOf(node));
  const ShardedChain& sharding = *index_.pipeline.meshes[mesh_].sharding;
  const auto strategy_of = [&](NodeId forward) -> const Strategy* {
    const int link = forward.valid() ? index_.chain.link_of[forward] : Chain::kUnanchored;
    const bool is_link = link != Chain::kUnanchored && index_.chain.links[link] == forward;
    return is_link ? &shared_.search.OptionOf(sharding, link).strategy : nullptr;
  };
  Strategy strategy;
  if (node.origin.role == Role::kForward) {
    strategy = *strategy_of(id);
  } else {
    std::vector<std::optional<MeshLayout>> present(node.operands.size());
    for (size_t i = 0; i < present.size(); ++i) {
      const std::vector<Version> versions = VersionsOf(node.operands[i]);
      if (index_.IsAnchored(node.operands[i]) && !versions.empty())
        present[i] = builder_.LayoutOf(versions[0].value);
    }
    strategy =
        BackwardStrategy(module_, node, rule, strategy_of(node.origin.forward_node), present);
  }
  const bool is_among_experts =
      setting_.grid.ExpertAxes() != 0 &&
      (index_.chain.interior.nodes[id] || (node.As<Routing>() != nullptr && ExpertPartOf(rule)));
  const std::vector<int> results = is_among_experts
                                       ? std::vector{RunAmongExperts(node, rule, strategy)}
                                       : Run(node, rule, strategy);
  for (size_t i = 0; i < results.size(); ++i) Remember(node.results[i], results[i]);
}

std::vector<int> MeshPartitioner::Run(const Node& node, const FactorRule& rule,
                                      const Strategy& strategy) {
  std::vector<int> operands;
  operands.reserve(node.operands.size());
  for (int i = 0; i < std::ssize(node.operands); ++i)
    operands.push_back(Get(node.operands[i], OperandLayout(rule, strategy, i)));
  std::vector<MeshLayout> layouts;
  layouts.reserve(node.results.size());
  for (int i = 0; i < std::ssize(node.results); ++i)
    layouts.push_back(ResultLayout(rule, strategy, i));
  return Append(node, std::move(operands), layouts);
}

std::vector<int> MeshPartitioner::Append(const Node& node, std::vector<int> operands,
                                         const std::vector<MeshLayout>& layouts) {
  std::vector<ValueInfo> results;
  for (size_t i = 0; i < layouts.size(); ++i) {
    const ValueInfo& whole = module_.value(node.results[i]);
    results.push_back({whole.type, WithMesh(whole.layout, layouts[i])});
  }
  step_.module.set_origin({node.origin.name, node.origin.role, node.origin.forward_node});
  std::vector<int> made = builder_.Append(node.op, std::move(operands), results);
  if (IsQuantizing(node)) AddAmaxTerm(node.results[1], made[1]);
  return made;
}

std::vector<MeshPartitioner::Version> MeshPartitioner::VersionsOf(int value) const {
  std::vector<Version> versions;
  for (const Versions* scope : {context_.lasting, context_.passing}) {
    if (const auto known = scope->find(value); known != scope->end()) {
      std::ranges::copy_if(known->second, std::back_inserter(versions),
                           [&](const Version& version) { return version.round <= context_.round; });
    }
  }
  return versions;
}

std::optional<int> MeshPartitioner::FindExact(int value, const MeshLayout& layout) const {
  for (const Version& version : VersionsOf(value)) {
    if (builder_.LayoutOf(version.value) == layout) return version.value;
  }
  return std::nullopt;
}

// A forward pass of a recomputed layer leaves only the first version of the layer's results.
int MeshPartitioner::RememberAs(int key, int value, int made) {
  bool lasts = true;
  if (context_.row_task >= 0 &&
      step_.row_tasks[context_.row_task].id.direction == Direction::kForward) {
    const StageChoice& stage = index_.pipeline.stages[step_.row_tasks[context_.row_task].id.stage];
    const bool recomputes = stage.recomputed_end > stage.links.begin;
    const int link = index_.chain.link_of[module_.value(value).node];
    const bool is_copy = !VersionsOf(value).empty() || link == Chain::kUnanchored;
    lasts = !index_.is_dropped[value] && !(recomputes && is_copy && link < stage.recomputed_end);
  }
  (*(lasts ? context_.lasting : context_.passing))[key].push_back({made, context_.round});
  return made;
}

int MeshPartitioner::Get(int value, const MeshLayout& layout) {
  if (const std::optional<int> known = FindExact(value, layout)) return *known;
  if (index_.IsAnchored(value)) return GetAnchored(value, layout);
  if (IsPerMicrobatch(module_, value) || context_.row_task < 0)
    return Remember(value, MakeUnanchored(value, layout));
  return GetForRows(value, layout);
}

int MeshPartitioner::GetAnchored(int value, const MeshLayout& layout) {
  if (VersionsOf(value).empty()) {
    if (index_.MeshOf(value) == mesh_) {
      RunAnchored(module_.value(value).node);  // Again.
    } else {
      (*context_.lasting)[value].push_back({Receive(value, layout), context_.round});
    }
  }
  const Version nearest = std::ranges::min(VersionsOf(value), {}, [&](const Version& version) {
    return Effort(builder_.LayoutOf(version.value), layout);
  });
  const int made = builder_.Reshard(nearest.value, layout);
  return made == nearest.value ? made : Remember(value, made);
}

// A value that is the same for all microbatches. With sharded state, weights and what follows from
// them stay spread over the devices until the last moment: once a step, or in each pass.
int MeshPartitioner::GetForRows(int value, const MeshLayout& layout) {
  const bool is_spread = setting_.state != StateSharding::kNone && index_.from_weights[value];
  const MeshLayout home =
      is_spread ? Spread(module_.value(value), layout, setting_.shape()) : layout;
  if (home == layout) return GetOnce(value, layout);
  return setting_.state == StateSharding::kZero3 ? GatherInPass(value, home, layout)
                                                 : GatherOnce(value, home, layout);
}

int MeshPartitioner::GetOnce(int value, const MeshLayout& layout) {
  const Enter enter(*this, context_.round);
  return Get(value, layout);
}

int MeshPartitioner::MakeUnanchored(int value, const MeshLayout& layout) {
  const Node& node = module_.producer(value);
  if (IsSource(node)) return builder_.Reshard(MakeSource(value, layout), layout);
  const FactorRule rule = node.op->Factors(module_.TypesOf(node));
  const int result = value - node.results[0];
  const Strategy strategy = IfSuitable(node, rule, StrategyFor(rule, rule.results[result], layout));
  return builder_.Reshard(Run(node, rule, strategy)[result], layout);
}

// Where an op mixes rows, a split that suits one of its tensors may cut across another's rows.
Strategy MeshPartitioner::IfSuitable(const Node& node, const FactorRule& rule,
                                     const Strategy& strategy) const {
  return Suits(module_, node, rule, strategy) ? strategy : Strategy();
}

// State takes the layout in which it is first asked for, if no earlier plan has placed it. An input
// is fed in whole rows.
int MeshPartitioner::MakeSource(int value, const MeshLayout& layout) {
  const Node& node = module_.producer(value);
  const ValueInfo& whole = module_.value(value);
  if (node.As<InputSource>() != nullptr) {
    MeshLayout fed = layout;
    std::ranges::replace_if(
        fed, [&](const AxisLayout& axis) { return axis != whole.layout.axis(0); }, Replicated{});
    const auto [entry, is_new] = inputs_.try_emplace({value, fed});
    if (is_new) entry->second = builder_.Append(node.op, {}, whole, fed);
    return entry->second;
  }
  if (const auto known = sources_.find(value); known != sources_.end()) return known->second;
  if (node.As<Accumulation>() != nullptr) {
    const int total = Total(value, layout);
    return sources_[value] = total;
  }
  const auto* state = node.As<StateSource>();
  sources_[value] = builder_.Append(node.op, {}, whole, state == nullptr ? MeshLayout() : layout);
  if (state != nullptr) step_.state.push_back({state->index, sources_[value]});
  return sources_[value];
}

// Between hosts, each byte crosses once, and the mesh then gathers the copies that it needs.
int MeshPartitioner::Receive(int value, const MeshLayout& wanted) {
  if (const auto known = sources_.find(value); known != sources_.end()) return known->second;
  const MeshId source = index_.MeshOf(value);
  const VirtualMesh& devices = index_.pipeline.meshes[mesh_].devices;
  const Link across = devices.LinkTo(index_.pipeline.meshes[source].devices);
  const MeshAxes axes = setting_.axes() & AxesWith(wanted, Replicated{});
  const double bytes = Pricer(module_, {}, setting_).Bytes(value, Completed(wanted));
  const double spared = bytes * (1 - 1.0 / GroupSize(setting_.shape(), axes));
  const bool gathers =
      spared / across.bytes_per_second >
      CollectiveSeconds(setting_.links[axes].gathering, proto::Collective::ALL_GATHER, bytes);
  const MeshLayout layout =
      gathers ? Spread(module_.value(value), wanted, setting_.shape()) : wanted;
  return sources_[value] = Receive(
             source, shared_.meshes[source].sent_.at(value), layout,
             {.passes = std::pair(index_.PassOf(value), step_.row_tasks[context_.row_task].id)});
}

int MeshPartitioner::Receive(MeshId source, int sent, MeshLayout layout, const Crossing& way) {
  const ValueInfo& theirs = shared_.result.meshes[source].module.value(sent);
  if (!AreCoherent(layout, MeshLayoutOf(theirs.layout))) layout = {};
  const int received = builder_.Append(ArrivalOp(), {}, theirs, layout);
  std::vector<Crossing>& crossings = shared_.result.crossings;
  auto crossing = std::ranges::find_if(crossings, [&](const Crossing& other) {
    return other.source == source && other.target == mesh_ && other.passes == way.passes &&
           other.round == way.round;
  });
  if (crossing == crossings.end())
    crossing = crossings.insert(crossing, {source, mesh_, way.passes, way.round});
  crossing->items.push_back({sent, received});
  return received;
}

}  // namespace pipeshard
