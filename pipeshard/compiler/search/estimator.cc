#include "pipeshard/compiler/search/estimator.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/search/device_groups.h"
#include "pipeshard/compiler/search/stage_cuts.h"
#include "pipeshard/plan/cost/communicator_memory.h"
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

// One number is summed over all devices.
double NormSeconds(const Pipeline& pipeline) {
  std::vector<int> hosts;
  for (const MeshChoice& mesh : pipeline.meshes) {
    for (int i = 0; i < mesh.devices.size(); ++i) hosts.push_back(mesh.devices.host(i));
  }
  const CollectiveTraffic traffic({hosts}, pipeline.meshes.front().devices.cluster());
  return CollectiveSeconds(traffic.link, proto::Collective::ALL_REDUCE, sizeof(float));
}

int64_t CountUnlikeNeighbours(const Pipeline& pipeline) {
  int64_t unlike = 0;
  for (auto mesh = pipeline.meshes.begin() + 1; mesh < pipeline.meshes.end(); ++mesh)
    unlike += mesh->setting().grid != (mesh - 1)->setting().grid ? 1 : 0;
  return unlike;
}

}  // namespace

Outline OutlineOf(const Candidate& candidate) {
  std::vector<AxisSizes> shapes;
  for (const Candidate::Mesh& mesh : candidate.meshes) shapes.push_back(mesh.grid.shape);
  return {candidate.schedule, candidate.stages, std::move(shapes)};
}

double Score(double seconds, double bytes) {
  constexpr double kResolution = 1e-4;
  return std::round((std::log(seconds) + 0.004 * std::log(std::max(bytes, 1.0))) / kResolution);
}

double MeanRows(int64_t batch, int64_t microbatches, int64_t devices) {
  const int64_t rows = batch / microbatches;
  const int64_t larger = batch % microbatches;
  const int64_t all =
      larger * CeilDiv(rows + 1, devices) + (microbatches - larger) * CeilDiv(rows, devices);
  return static_cast<double>(all) / static_cast<double>(microbatches);
}

double Friction(int64_t unlike_neighbours, int meshes) {
  constexpr double kIfAllDiffer = 0.04;
  return 1 + kIfAllDiffer * std::sqrt(static_cast<double>(unlike_neighbours) / meshes);
}

double ExposedSeconds(const Price& price, double late_seconds) {
  constexpr double kOneBucket = 0.125;  // The first of weights and the last of gradients show.
  return price.once + std::max(price.prefetched - price.forward, kOneBucket * price.prefetched) +
         std::max({price.overlapping - price.backward - price.weight_gradient,
                   kOneBucket * price.overlapping, late_seconds});
}

int CommunicatorsBetween(int meshes) { return 1 + 2 * std::min(meshes - 1, 2); }

double CommunicatorBytes(const Cluster& cluster, const DeviceSpec& device, int count) {
  return device.is_cpu() ? 0 : static_cast<double>(count * NcclCommunicatorBytes(cluster));
}

std::pair<double, double> Estimate::RankIf(double seconds) const {
  const double bytes =
      std::ranges::max(pipeline.meshes, {}, &MeshChoice::estimated_bytes).estimated_bytes;
  return {std::max(fullness, 1.0), Score(seconds, bytes)};
}

Estimator::Estimator(const Chain& chain, const VirtualMesh& mesh, const Request& request,
                     ShardingSearch& search)
    : chain_(chain),
      mesh_(mesh),
      request_(request),
      search_(search),
      costs_(chain, request.given.recompute),
      crossings_(search.module(), chain) {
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

std::optional<MeshChoice> Estimator::Shard(const Candidate::Mesh& mesh,
                                           const PipelineShape& shape) {
  VirtualMesh devices = PartOf(mesh_, mesh.devices);
  const bool is_alone = devices.size() == 1;
  const auto [links, is_new] = links_.try_emplace({devices.devices_per_host(), mesh.grid.shape});
  if (is_new) links->second = LinksOf(devices, mesh.grid.shape);
  const ShardedChain* sharding =
      search_.Solve({.grid = mesh.grid,
                     .microbatch_rows = CeilDiv(request_.batch, shape.microbatches),
                     .state = is_alone ? StateSharding::kNone : mesh.state,
                     .memory_price = is_alone ? 0 : mesh.memory_price,
                     .device = WeakestDevice(mesh_, mesh.devices),
                     .links = links->second,
                     .has_both_ends = is_alone || search_.tied_weights().empty() ||
                                      shape.MeshOf(0) == shape.MeshOf(shape.stages - 1)});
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
  const auto [times, link_seconds] = ShareLinks(pipeline);
  const Sample& whole = SampleOf(pipeline.shape, kSettledRounds);
  const double played = PipelineSeconds(whole.shape, whole.orders, times);
  const double seconds = std::max(
      played, whole.shape.microbatches * link_seconds + times[0].forward + times[0].backward);
  const int left = pipeline.shape.microbatches - whole.shape.microbatches;
  if (left == 0) return seconds;
  const Sample& shorter = SampleOf(pipeline.shape, kSettledRounds - 1);
  double pace =
      std::max(link_seconds, (played - PipelineSeconds(shorter.shape, shorter.orders, times)) /
                                 pipeline.shape.meshes);
  ByMesh<double> work(pipeline.shape.meshes);
  ByMesh<double> traffic(pipeline.shape.meshes);
  for (int stage = 0; stage < pipeline.shape.stages; ++stage) {
    const StageTimes& own = times[stage];
    const MeshId mesh = pipeline.shape.MeshOf(stage);
    pace =
        std::max({pace, work[mesh] += own.forward + own.backward, traffic[mesh] += own.transfer});
  }
  return seconds + left * pace;
}

double Estimator::GradientTileOf(const TiedWeight& weight, const TiedWeight::Use& use,
                                 const ShardedChain& sharding) const {
  const MeshAxes axes = sharding.setting.state == StateSharding::kNone
                            ? SplitAxes(search_.OptionOf(sharding, use.link).operands[use.operand])
                            : sharding.setting.axes();
  return weight.gradient_bytes / GroupSize(sharding.setting.shape(), axes);
}

// Each use of a tied weight was priced as a weight. But a mesh has it once, and also a gradient
// from each other mesh that has it.
void Estimator::SetOtherBytes(const Pipeline& pipeline, const std::vector<int>& cuts,
                              std::vector<StageSlot>& slots) const {
  const PipelineShape& shape = pipeline.shape;
  for (StageSlot& slot : slots) {
    slot.other_bytes =
        CommunicatorBytes(mesh_.cluster(), slot.sharding->setting.device,
                          slot.sharding->communicators + CommunicatorsBetween(shape.meshes)) *
        shape.meshes / shape.stages;
  }
  const auto stage_of = [&](const TiedWeight::Use& use) {
    const auto link_at = [&](int place) { return chain_.places[place]; };
    return static_cast<int>(std::ranges::upper_bound(cuts, use.link, {}, link_at) - cuts.begin()) -
           1;
  };
  for (const TiedWeight& weight : search_.tied_weights()) {
    std::set<MeshId> holders;
    for (const TiedWeight::Use& use : weight.uses) holders.insert(shape.MeshOf(stage_of(use)));
    const auto others = static_cast<double>(holders.size() - 1);
    for (const TiedWeight::Use& use : weight.uses) {
      StageSlot& slot = slots[stage_of(use)];
      const bool is_first = holders.erase(shape.MeshOf(stage_of(use))) > 0;
      const double channels = CommunicatorBytes(mesh_.cluster(), slot.sharding->setting.device, 2);
      slot.other_bytes += is_first
                              ? others * (GradientTileOf(weight, use, *slot.sharding) + channels)
                              : -search_.StateBytesOf(use, *slot.sharding);
    }
  }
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
      const double tile = GradientTileOf(weight, use, *own.sharding);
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
  std::vector<StageSlot> slots = SlotsOf(estimate.candidate, pipeline);
  SetOtherBytes(pipeline, EvenCuts(costs_, shape.stages), slots);
  const std::vector<int> cuts =
      given_cuts_.empty() ? CutStages(costs_, Averaged(slots, shape)) : given_cuts_;
  SetOtherBytes(pipeline, cuts, slots);
  ByMesh<std::vector<int>> stages_of(shape.meshes);
  for (int stage = 0; stage < shape.stages; ++stage)
    stages_of[shape.MeshOf(stage)].push_back(stage);
  std::vector<StageFit> fits(shape.stages);
  for (const MeshId mesh : shape.mesh_ids()) {
    pipeline.meshes[mesh].estimated_bytes = estimate.candidate.meshes[mesh].memory_scale *
                                            FitMesh(costs_, slots, cuts, stages_of[mesh], fits);
  }
  ByMesh<double> once(shape.meshes);
  const double devices = pipeline.CountDevices();
  for (int stage = 0; stage < shape.stages; ++stage) {
    const Price& price = fits[stage].price;
    pipeline.stages.push_back({{chain_.places[cuts[stage]], chain_.places[cuts[stage + 1]]},
                               chain_.places[fits[stage].recomputed_end]});
    pipeline.times.push_back(
        {price.forward, price.backward + price.weight_gradient, price.weight_gradient,
         stage == 0 ? 0
                    : StageCosts::TransferSeconds(slots[stage], cuts[stage],
                                                  crossings_.CopiesInto(stage, cuts))});
    const double exposed =
        ExposedSeconds(price, slots[stage].sharding->LateSeconds({cuts[stage], cuts[stage + 1]}));
    once[shape.MeshOf(stage)] += exposed;
    const double share = pipeline.meshes[shape.MeshOf(stage)].devices.size() / devices;
    pipeline.estimated_times.compute +=
        share * (shape.microbatches * (price.seconds() - price.collectives) + price.once);
    pipeline.estimated_times.collectives +=
        share * (shape.microbatches * price.collectives + exposed - price.once);
    estimate.saves_memory |= fits[stage].recomputed_end > cuts[stage];
  }
  return std::ranges::max(once);
}

std::optional<Estimate> Estimator::Complete(const Candidate& candidate) {
  Estimate estimate = {candidate, {request_.batch, candidate.shape()}};
  Pipeline& pipeline = estimate.pipeline;
  pipeline.shape.joins = request_.joins();
  for (const Candidate::Mesh& mesh : candidate.meshes) {
    std::optional<MeshChoice> choice = Shard(mesh, pipeline.shape);
    if (!choice) return std::nullopt;
    pipeline.meshes.push_back(*std::move(choice));
  }
  const double once = PlaceStages(estimate);
  for (const MeshChoice& mesh : pipeline.meshes) {
    const auto limit = static_cast<double>(mesh.setting().device.memory_bytes);
    if (limit > 0) estimate.fullness = std::max(estimate.fullness, mesh.estimated_bytes / limit);
  }
  // Unequal microbatches were priced as the largest.
  double filled = 0;
  for (const MeshChoice& mesh : pipeline.meshes) {
    const int devices = mesh.sharding->row_devices;
    filled += MeanRows(request_.batch, candidate.microbatches, devices) /
              static_cast<double>(CeilDiv(mesh.setting().microbatch_rows, devices) *
                                  pipeline.shape.meshes);
  }
  pipeline.estimated_seconds =
      PassSeconds(pipeline) * filled *
          Friction(CountUnlikeNeighbours(pipeline), pipeline.shape.meshes) +
      once + TiedSeconds(pipeline) + NormSeconds(pipeline) + mesh_.cluster().step_overhead_seconds;
  StepTimes& times = pipeline.estimated_times;
  times.idle = std::max(pipeline.estimated_seconds - times.seconds(), 0.0);
  return estimate;
}

}  // namespace pipeshard
