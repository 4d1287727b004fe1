// The part of MeshPartitioner that follows the passes: sums, the norm, and the state.
#include <algorithm>

#include "absl/strings/match.h"
#include "pipeshard/compiler/partition/mesh_partitioner.h"
#include "pipeshard/compiler/sharding/propagation.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Whether one collective can take the step on a value as it lies.
bool IsOneCollective(const Resharding& change, const Shape& shape) {
  if (change.kind == Resharding::Kind::kAllReduce) return true;
  const DimFactor& factor = change.factor;
  return change.kind == Resharding::Kind::kReduceScatter &&
         factor.size * factor.inner * DenseStrides(shape)[factor.dim] == NumElements(shape);
}

std::pair<NodeId, int> FirstUseOf(const Module& module, int sum) {
  std::vector<std::pair<NodeId, int>> uses;
  for (const int term : module.producer(sum).operands) {
    const Origin& origin = module.producer(term).origin;
    uses.emplace_back(origin.forward_node, origin.operand);
  }
  return uses.empty() ? std::pair<NodeId, int>() : std::ranges::min(uses);
}

// Whether evaluation gives this result too.
bool IsReported(const std::string& name) {
  return name == kLossFetch || name == kLabelCountFetch ||
         absl::StartsWith(name, kMetricFetchPrefix);
}

}  // namespace

// Where a sum ends up, if its terms have this layout.
MeshLayout MeshPartitioner::HomeOf(int sum, const MeshLayout& terms) const {
  const bool is_spread = setting_.state != StateSharding::kNone && index_.from_weights[sum];
  return is_spread ? Spread(module_.value(sum), Completed(terms), setting_.shape())
                   : Completed(terms);
}

void MeshPartitioner::AddTerm(int term, int sum) {
  const Shape& term_shape = module_.value(term).type.shape;
  const Shape& sum_shape = module_.value(sum).type.shape;
  MeshLayout layout = builder_.LayoutOf(VersionsOf(term)[0].value);
  std::ranges::replace_if(
      layout,
      [](const AxisLayout& axis) { return IsPartial(axis) && axis != AxisLayout(Partial{}); },
      Replicated{});
  layout = ForShape(layout, term_shape, sum_shape);
  if (setting_.state == StateSharding::kZero3) {
    const MeshLayout home = HomeOf(sum, layout);
    if (home != Completed(layout)) layout = home;
  }
  const MeshLayout as_term = ForShape(layout, sum_shape, term_shape);
  builder_.AddTerm(
      builder_.ReshardBeside(VersionsOf(term)[0].value, as_term, Resharding::Kind::kReduceScatter),
      AccumulatorFor(sum, ForShape(as_term, term_shape, sum_shape), context_.round));
}

// A maximum may count an element twice, so it takes a term in any layout, and as often as the term
// is computed. Only the mesh with the product quantizes, so only it has the scale and needs this.
void MeshPartitioner::AddAmaxTerm(int term, int made) {
  const int amax = index_.amax_of_term.at(term);
  sources_[amax] = AccumulatorFor(amax, {}, index_.rounds.pipeline);
  Accumulator& accumulator = step_.accumulators[accumulators_.at(amax)[0]];
  accumulator.is_amax = true;
  accumulator.is_early &= setting_.state != StateSharding::kNone && context_.row_task < 0 &&
                          context_.round == index_.rounds.pipeline;
  builder_.AddTerm(made, sources_[amax]);
}

void MeshPartitioner::AddUnanchoredTerms(Direction direction) {
  for (const auto& [term, sum] : index_.sums_of_term) {
    const Direction own = index_.IsForwardSum(sum) ? Direction::kForward : Direction::kBackward;
    if (!index_.IsAnchored(term) && own == direction) AddUnanchoredTerm(term, sum);
  }
}

// No search has chosen for it, so it splits the rows as far as they go.
void MeshPartitioner::AddUnanchoredTerm(int term, int sum) {
  const Node& node = module_.producer(term);
  if (IsSource(node)) {
    Get(term, {});
    return AddTerm(term, sum);
  }
  const FactorRule rule = node.op->Factors(module_.TypesOf(node));
  Strategy strategy;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const AxisLayout time = module_.value(node.operands[i]).layout.axis(0);
    if (FactorOf(time) == nullptr) continue;
    MeshLayout layout;
    int64_t devices = 1;
    for (int axis = 0; axis < std::ssize(setting_.shape()); ++axis) {
      devices *= setting_.shape()[axis];
      if (setting_.shape()[axis] > 1 && devices <= setting_.microbatch_rows) layout[axis] = time;
    }
    strategy = StrategyFor(rule, rule.operands[i], layout);
  }
  Remember(term, Run(node, rule, IfSuitable(node, rule, strategy))[term - node.results[0]]);
  AddTerm(term, sum);
}

int MeshPartitioner::AccumulatorFor(int sum, const MeshLayout& layout, int round) {
  std::vector<size_t>& own = accumulators_[sum];
  auto match = std::ranges::find_if(
      own, [&](size_t i) { return builder_.LayoutOf(step_.accumulators[i].value) == layout; });
  if (match == own.end()) {
    match = own.insert(match, step_.accumulators.size());
    Accumulator made = {builder_.Append(AccumulationOp(), {}, module_.value(sum), layout), round};
    made.first_use = FirstUseOf(module_, sum);
    step_.accumulators.push_back(std::move(made));
  }
  if (context_.row_task >= 0) step_.accumulators[*match].tasks.insert(context_.row_task);
  return step_.accumulators[*match].value;
}

int MeshPartitioner::Reduce(Accumulator& accumulator, const MeshLayout& home) {
  int value = accumulator.value;
  const std::vector<ReshardStep> path = ReshardPath(builder_.LayoutOf(value), home).value();
  if (!path.empty() && IsOneCollective(path[0].change, builder_.info(value).type.shape)) {
    const TileBuilder::Scope no_task(builder_, {});
    value = builder_.Apply(value, path[0]);
    accumulator.reduction = builder_.info(value).node;
  }
  return builder_.Reshard(value, home);
}

// The sum of this mesh's terms, in the round after theirs.
int MeshPartitioner::OwnTotal(int sum) {
  if (const auto known = own_totals_.find(sum); known != own_totals_.end()) return known->second;
  const int round = index_.round_of_sum.at(sum);
  const Enter enter(*this, round < index_.rounds.pipeline || index_.IsForwardSum(sum)
                               ? round + 1
                               : index_.rounds.exchange());
  const std::vector<size_t>& own = accumulators_.at(sum);
  const MeshLayout home = HomeOf(sum, builder_.LayoutOf(step_.accumulators[own[0]].value));
  std::optional<int> total;
  for (size_t accumulator : own) {
    const int part = Reduce(step_.accumulators[accumulator], home);
    total = total ? builder_.Add(*total, part) : part;
  }
  return own_totals_[sum] = total.value();
}

int MeshPartitioner::Total(int sum, const MeshLayout& wanted) {
  const int round = index_.round_of_sum.at(sum);
  if (round == index_.rounds.norm()) return AccumulatorFor(sum, {}, round);
  if (round <
      index_.rounds.pipeline) {  // Each mesh that needs a weight-free sum computes all of it.
    const int task = AddRowTask({round});
    Versions versions;
    const Enter enter(*this, {round, task, &versions, &versions},
                      {&step_.row_tasks[task].contents});
    for (int term : module_.producer(sum).operands) AddUnanchoredTerm(term, sum);
    return OwnTotal(sum);
  }
  // Every mesh adds the totals in the same order, so the copies of a tied weight stay equal.
  const int exchange =
      index_.IsForwardSum(sum) ? index_.rounds.collection() : index_.rounds.exchange();
  const Enter enter(*this, exchange + 1);
  const MeshLayout home = accumulators_.contains(sum) ? builder_.LayoutOf(OwnTotal(sum)) : wanted;
  std::optional<int> total;
  for (MeshPartitioner& other : shared_.meshes) {
    if (!other.accumulators_.contains(sum)) continue;
    int part = other.OwnTotal(sum);
    if (&other != this) {
      const Enter there(other, exchange);
      other.builder_.Send(part);
      part = builder_.Reshard(Receive(other.mesh_, part, home, {.round = exchange}), home);
    }
    total = total ? builder_.Add(*total, part) : part;
  }
  return total.value();
}

void MeshPartitioner::WriteReport() {
  const Enter enter(*this, index_.rounds.report());
  for (const auto& [name, value] : module_.tables().outputs) {
    if (!index_.IsAnchored(value)) Yield(value);
    if (index_.trains() && IsReported(name))
      step_.fetches.push_back({name, Get(value, {}), context_.round});
  }
}

void MeshPartitioner::Update(size_t held) {
  const int updated = module_.tables().state[step_.state[held].entry].updated;
  if (updated < 0) return;
  const int value = Get(updated, builder_.LayoutOf(step_.state[held].value));
  step_.state[held].updated = value;
  step_.state[held].round = context_.round;
}

bool MeshPartitioner::IsHeldAnywhere(int entry) const {
  return std::ranges::any_of(shared_.meshes, [&](const MeshPartitioner& mesh) {
    return std::ranges::count(mesh.state(), entry, &HeldState::entry) > 0;
  });
}

// The state that the model itself updates. All new values are computed before any state changes.
// Every mesh gets the vectors among them, since a training step does not read running statistics,
// and so cannot tell where evaluation will.
void MeshPartitioner::WriteBuffers(bool is_last) {
  const Enter enter(*this, index_.rounds.exchange());
  const ModuleTables& tables = module_.tables();
  for (int entry = 0; entry < std::ssize(tables.state) && !tables.has_placed_state(); ++entry) {
    const proto::State& state = tables.state[entry].description;
    const bool is_vector = state.kind() == proto::State::MODEL_BUFFER && state.shape_size() <= 1;
    if (state.is_updated() && (is_vector || (is_last && !IsHeldAnywhere(entry))))
      MakeSource(tables.state[entry].value, {});
  }
  for (size_t i = 0; i < step_.state.size(); ++i) {  // It grows.
    if (!tables.state[step_.state[i].entry].description.is_updated()) continue;
    Update(i);
    builder_.Keep(step_.state[i].updated);
    const Rounds& rounds = index_.rounds;
    step_.state[i].round = rounds.accumulates ? rounds.accumulation() : rounds.update();
  }
}

void MeshPartitioner::WriteAccumulation() {
  const Enter enter(*this, index_.rounds.accumulation());
  for (size_t i = 0; i < step_.state.size(); ++i) {
    const proto::State& state = module_.tables().state[step_.state[i].entry].description;
    if (state.kind() == proto::State::GRADIENT_SUM) Update(i);
  }
}

// The mesh's part of it, split as its operand is.
int MeshPartitioner::SumOfSquares(int value, const MeshLayout& layout) {
  const Node& square = module_.producer(value);
  const FactorRule rule = square.op->Factors(module_.TypesOf(square));
  return Run(square, rule, StrategyFor(rule, rule.operands[0], layout))[0];
}

// All that reads the weights of this step runs here, before the update changes them. A gradient may
// need further weights, whose gradients are then needed too.
void MeshPartitioner::WriteNorm() {
  const Enter enter(*this, index_.rounds.norm());
  const int norm = std::ranges::find(index_.round_of_sum, index_.rounds.norm(),
                                     &std::pair<const int, int>::second)
                       ->first;
  const int accumulator = Get(norm, {});
  for (size_t i = 0; i < step_.state.size(); ++i) {
    const HeldState held = step_.state[i];
    const int weight = module_.tables().state[held.entry].value;
    const auto term = index_.norm_term.find(weight);
    if (term == index_.norm_term.end()) continue;
    const MeshLayout layout = builder_.LayoutOf(held.value);
    Get(module_.producer(term->second).operands[0], layout);
    if (!shared_.counted_weights.insert(weight).second) continue;
    const int part = SumOfSquares(term->second, layout);
    // The norm is summed over every device, and some have the same part.
    const double copies =
        GroupSize(setting_.shape(), kAllAxes ^ AxesWhere(builder_.LayoutOf(part), IsPartial));
    builder_.AddTerm(builder_.Scale(part, 1 / copies), accumulator);
  }
}

// The norms of all sharded tensors are completed in one batch for each set of axes.
void MeshPartitioner::WriteTensorNorms() {
  std::map<MeshLayout, std::vector<std::pair<int, int>>> batches;
  for (const HeldState& held : std::vector(step_.state)) {
    const auto [first, last] =
        index_.tensor_norms.equal_range(module_.tables().state[held.entry].value);
    for (auto norm = first; norm != last; ++norm) {
      const int part = SumOfSquares(norm->second, builder_.LayoutOf(held.value));
      batches[builder_.LayoutOf(part)].emplace_back(norm->second, part);
    }
  }
  for (const auto& [layout, parts] : batches) {
    std::vector<ReshardStep> path = ReshardPath(layout, {}).value();
    for (const auto& [norm, part] : parts) {
      Remember(norm, path.empty() ? part : builder_.Apply(part, path[0]));
      if (!path.empty()) path[0].change.joins_previous = true;
    }
  }
}

void MeshPartitioner::WriteUpdates() {
  const Enter enter(*this, index_.rounds.update());
  WriteTensorNorms();
  WriteOrthogonalizations();
  for (size_t i = 0; i < step_.state.size(); ++i) {  // It grows.
    if (step_.state[i].updated < 0) Update(i);
  }
}

void MeshPartitioner::WriteOutcome() {
  const Enter enter(*this, index_.rounds.update());
  for (const auto& [name, value] : module_.tables().outputs) {
    if (index_.trains() && !IsReported(name))
      step_.fetches.push_back({name, Get(value, {}), context_.round});
  }
  // A weight that nothing uses still needs a place, if it is to be drawn and saved.
  std::set<int> held;
  for (const MeshPartitioner& mesh : shared_.meshes) {
    for (const HeldState& state : mesh.state()) held.insert(state.entry);
  }
  for (int entry = 0; entry < std::ssize(module_.tables().state); ++entry) {
    const StateEntry& state = module_.tables().state[entry];
    if (state.initial >= 0 && !held.contains(entry)) Get(state.value, {});
  }
}

void MeshPartitioner::WriteCreateState() {
  Versions versions;
  const Enter enter(*this, {0, -1, &versions, &versions}, {&step_.create_state});
  for (HeldState& held : step_.state) {
    const int initial = module_.tables().state[held.entry].initial;
    if (initial >= 0) held.initial = Get(initial, builder_.LayoutOf(held.value));
  }
}

}  // namespace pipeshard
