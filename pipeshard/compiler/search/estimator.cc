#include "pipeshard/compiler/search/estimator.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/search/device_groups.h"
#include "pipeshard/compiler/search/stage_cuts.h"
#include "pipeshard/plan/cost/link_cost.h"

namespace pipeshard {
namespace {

// A schedule repeats itself after this many microbatches for each mesh.
constexpr int kSettledRounds = 3;

// For cutting, the stages of a mesh share its memory equally, as if each held their mean.
std::vector<StageSlot> Averaged(std::vector<StageSlot> slots, const PipelineShape& shape) {
  const double share = static_cast<double>(shape.meshes) / shape.stages;
  ByMesh<Holding> means(shape.meshes, {0, 0, 0});
  for (int stage = 0; stage < shape.stages; ++stage) {
    Holding& mean = means[shape.MeshOf(stage)];
    mean.forward_to_backward += share * slots[stage].holding.forward_to_backward;
    mean.forward_to_last += share * slots[stage].holding.forward_to_last;
    mean.backward_to_last += share * slots[stage].holding.backward_to_last;
  }
  for (int stage = 0; stage < shape.stages; ++stage) {
    slots[stage].holding = means[shape.MeshOf(stage)];
    slots[stage].byte_limit *= share;
  }
  return slots;
}

double BytesTogether(const std::vector<StageFit>& fits, const std::vector<int>& stages) {
  double own = 0;
  double working = 0;
  for (int stage : stages) {
    own += fits[stage].bytes - fits[stage].working_bytes;
    working = std::max(working, fits[stage].working_bytes);
  }
  return own + working;
}

// The earlier stages of a mesh hold more microbatches, so they recompute first. Returns the mesh's
// bytes.
double FitMesh(const StageCosts& costs, const std::vector<StageSlot>& slots,
               const std::vector<int>& cuts, const std::vector<int>& stages,
               std::vector<StageFit>& fits) {
  const auto fit_within = [&](int stage, double limit) {
    StageSlot slot = slots[stage];
    slot.byte_limit = limit;
    fits[stage] = costs.Fit(slot, cuts[stage], cuts[stage + 1]);
  };
  for (int stage : stages) fit_within(stage, 0);
  for (int stage : stages) {
    const double excess = BytesTogether(fits, stages) - slots[stage].byte_limit;
    if (slots[stage].byte_limit > 0 && excess > 0)
      fit_within(stage, std::max(fits[stage].bytes - excess, 1.0));
  }
  return BytesTogether(fits, stages);
}

CutLink LinkBetween(const VirtualMesh& a, const VirtualMesh& b) {
  if (a.host(0) == b.host(b.size() - 1) && a.host(a.size() - 1) == b.host(0)) return {&a.cluster()};
  return {&a.cluster(),
          static_cast<int>(std::min(a.devices_per_host().size(), b.devices_per_host().size()))};
}

// One number is summed over all devices.
double NormSeconds(const Pipeline& pipeline) {
  std::vector<int> hosts;
  for (const MeshChoice& mesh : pipeline.meshes) {
    for (int i = 0; i < mesh.devices.size(); ++i) hosts.push_back(mesh.devices.host(i));
  }
  const CollectiveTraffic traffic({hosts}, pipeline.meshes.front().devices.cluster());
  return CollectiveSeconds(traffic.link, proto::Collective::ALL_REDUCE, sizeof(float));
}

}  // namespace

double Score(double seconds, double bytes) {
  constexpr double kResolution = 1e-4;
  return std::round((std::log(seconds) + 0.01 * std::log(std::max(bytes, 1.0))) / kResolution);
}

std::pair<double, double> Estimate::rank() const {
  const double bytes =
      std::ranges::max(pipeline.meshes, {}, &MeshChoice::estimated_bytes).estimated_bytes;
  return {std::max(fullness, 1.0), Score(pipeline.estimated_seconds, bytes)};
}

Estimator::Estimator(const Chain& chain, const VirtualMesh& mesh, const Request& request,
                     ShardingSearch& search)
    : chain_(chain),
      mesh_(mesh),
      request_(request),
      search_(search),
      costs_(chain, request.given.recompute) {
  if (request.cuts.empty()) return;
  given_cuts_ = {0};
  for (int link : request.cuts)
    given_cuts_.push_back(
        static_cast<int>(std::ranges::lower_bound(chain.places, link) - chain.places.begin()));
  given_cuts_.push_back(costs_.end());
}

const Estimator::Sample& Estimator::SampleOf(PipelineShape shape, int rounds) {
  shape.microbatches =
      std::min(shape.microbatches, rounds * shape.meshes + shape.microbatches % shape.meshes);
  const auto [entry, is_new] = samples_.try_emplace(shape);
  if (is_new) {
    entry->second = {shape, OrderPasses(shape)};
    entry->second.holdings = HoldingsOf(shape, entry->second.orders);
  }
  return entry->second;
}

std::optional<MeshChoice> Estimator::Shard(const Candidate::Mesh& mesh, int microbatches) {
  VirtualMesh devices = PartOf(mesh_, mesh.devices);
  const bool is_alone = devices.size() == 1;
  const auto [links, is_new] =
      links_.try_emplace({mesh.devices.begin, mesh.devices.end, mesh.columns});
  if (is_new) links->second = GroupLinks(devices, mesh.columns);
  const ShardedChain* sharding =
      search_.Solve({.rows = devices.size() / mesh.columns,
                     .columns = mesh.columns,
                     .microbatch_rows = CeilDiv(request_.batch, microbatches),
                     .state = is_alone ? StateSharding::kNone : mesh.state,
                     .memory_price = is_alone ? 0 : mesh.memory_price,
                     .device = WeakestDevice(devices),
                     .links = links->second});
  if (sharding == nullptr) return std::nullopt;
  return MeshChoice{std::move(devices), sharding};
}

std::vector<StageSlot> Estimator::SlotsOf(const Candidate& candidate, const Pipeline& pipeline) {
  const PipelineShape& shape = pipeline.shape;
  const Sample& sample = SampleOf(shape, kSettledRounds);
  std::vector<StageSlot> slots;
  for (int stage = 0; stage < shape.stages; ++stage) {
    const MeshId mesh = shape.MeshOf(stage);
    const MeshChoice& choice = pipeline.meshes[mesh];
    const double limit = static_cast<double>(choice.setting().device.memory_bytes) /
                         candidate.meshes[mesh].memory_scale;
    StageSlot& slot = slots.emplace_back(StageSlot{choice.sharding, sample.holdings[stage], limit});
    if (shape.schedule == Schedule::kGPipe || shape.joins)
      slot.holding.forward_to_backward = slot.holding.forward_to_last = shape.microbatches;
    if (stage > 0 && shape.MeshOf(stage - 1) != mesh)
      slot.from_before =
          LinkBetween(pipeline.meshes[shape.MeshOf(stage - 1)].devices, choice.devices);
  }
  return slots;
}

// Beyond the sample, each further microbatch adds what the last ones did.
double Estimator::PassSeconds(const Pipeline& pipeline) {
  const Sample& whole = SampleOf(pipeline.shape, kSettledRounds);
  const double seconds = PipelineSeconds(whole.shape, whole.orders, pipeline.times);
  const int left = pipeline.shape.microbatches - whole.shape.microbatches;
  if (left == 0) return seconds;
  const Sample& shorter = SampleOf(pipeline.shape, kSettledRounds - 1);
  double pace = (seconds - PipelineSeconds(shorter.shape, shorter.orders, pipeline.times)) /
                pipeline.shape.meshes;
  ByMesh<double> work(pipeline.shape.meshes);
  ByMesh<double> traffic(pipeline.shape.meshes);
  for (int stage = 0; stage < pipeline.shape.stages; ++stage) {
    const StageTimes& times = pipeline.times[stage];
    const MeshId mesh = pipeline.shape.MeshOf(stage);
    pace = std::max(
        {pace, work[mesh] += times.forward + times.backward, traffic[mesh] += times.transfer});
  }
  return seconds + left * pace;
}

// Meshes that share a weight send each other its gradient, and each device gets all of its tile.
double Estimator::TiedSeconds(const Pipeline& pipeline) const {
  ByMesh<double> seconds(pipeline.shape.meshes);
  for (const TiedWeight& weight : search_.tied_weights()) {
    std::map<MeshId, TiedWeight::Use> holders;
    for (const TiedWeight::Use& use : weight.uses) {
      holders.emplace(pipeline.shape.MeshOf(pipeline.StageOf(use.link)), use);
    }
    for (const auto& [mesh, use] : holders) {
      const MeshChoice& own = pipeline.meshes[mesh];
      const int axes =
          own.setting().state == StateSharding::kNone
              ? SplitAxes(search_.OptionOf(*own.sharding, use.link).operands[use.operand])
              : own.setting().axes();
      const double tile = weight.gradient_bytes / GroupSize(own.setting().shape(), axes);
      for (const auto& [other, their_use] : holders) {
        if (other == mesh) continue;
        seconds[mesh] += LinkBetween(pipeline.meshes[other].devices, own.devices)
                             .Seconds(tile, tile * own.devices.size());
      }
    }
  }
  return std::ranges::max(seconds);
}

// Returns the longest time that a mesh spends once in a step.
double Estimator::PlaceStages(Estimate& estimate) {
  Pipeline& pipeline = estimate.pipeline;
  const PipelineShape& shape = pipeline.shape;
  const std::vector<StageSlot> slots = SlotsOf(estimate.candidate, pipeline);
  const std::vector<int> cuts =
      given_cuts_.empty() ? CutStages(costs_, Averaged(slots, shape)) : given_cuts_;
  ByMesh<std::vector<int>> stages_of(shape.meshes);
  for (int stage = 0; stage < shape.stages; ++stage)
    stages_of[shape.MeshOf(stage)].push_back(stage);
  std::vector<StageFit> fits(shape.stages);
  for (const MeshId mesh : shape.mesh_ids()) {
    pipeline.meshes[mesh].estimated_bytes = estimate.candidate.meshes[mesh].memory_scale *
                                            FitMesh(costs_, slots, cuts, stages_of[mesh], fits);
  }
  ByMesh<double> once(shape.meshes);
  for (int stage = 0; stage < shape.stages; ++stage) {
    const Price& price = fits[stage].price;
    pipeline.stages.push_back({{chain_.places[cuts[stage]], chain_.places[cuts[stage + 1]]},
                               chain_.places[fits[stage].recomputed_end]});
    pipeline.times.push_back(
        {price.forward, price.backward + price.weight_gradient, price.weight_gradient,
         stage == 0 ? 0 : StageCosts::TransferSeconds(slots[stage], cuts[stage])});
    // The last bucket is never hidden.
    constexpr double kLastBucket = 0.125;
    once[shape.MeshOf(stage)] +=
        price.once + std::max(price.overlapping - pipeline.times.back().backward,
                              kLastBucket * price.overlapping);
    estimate.saves_memory |= fits[stage].recomputed_end > cuts[stage];
  }
  return std::ranges::max(once);
}

std::optional<Estimate> Estimator::Complete(const Candidate& candidate) {
  Estimate estimate = {candidate, {request_.batch, candidate.shape()}};
  Pipeline& pipeline = estimate.pipeline;
  pipeline.shape.joins = request_.joins();
  for (const Candidate::Mesh& mesh : candidate.meshes) {
    std::optional<MeshChoice> choice = Shard(mesh, candidate.microbatches);
    if (!choice) return std::nullopt;
    pipeline.meshes.push_back(*std::move(choice));
  }
  const double once = PlaceStages(estimate);
  for (const MeshChoice& mesh : pipeline.meshes) {
    const auto limit = static_cast<double>(mesh.setting().device.memory_bytes);
    if (limit > 0) estimate.fullness = std::max(estimate.fullness, mesh.estimated_bytes / limit);
  }
  // Unequal microbatches were priced as the largest.
  const double filled =
      static_cast<double>(request_.batch) /
      static_cast<double>(CeilDiv(request_.batch, candidate.microbatches) * candidate.microbatches);
  pipeline.estimated_seconds = PassSeconds(pipeline) * (1 + filled) / 2 + once +
                               TiedSeconds(pipeline) + NormSeconds(pipeline) +
                               mesh_.cluster().step_overhead_seconds;
  return estimate;
}

}  // namespace pipeshard
