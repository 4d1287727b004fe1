#include "pipeshard/compiler/search/estimator.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/search/device_groups.h"
#include "pipeshard/compiler/search/stage_cuts.h"

namespace pipeshard {
namespace {

// A schedule repeats itself after this many microbatches for each mesh.
constexpr int kSettledRounds = 3;

std::vector<Holding> PeaksOf(const std::vector<Pass>& order, const PipelineShape& shape) {
  const double share = static_cast<double>(shape.meshes) / shape.stages;
  const double deferred = SplitsBackward(shape.schedule) ? share : 0;
  const auto sum = [](const Holding& held) {
    return held.before_backward + held.before_weight_gradient;
  };
  Holding now = {0, 0};
  Holding most_activations = now;
  Holding most_deferred = now;
  for (const Pass& pass : order) {
    switch (pass.direction) {
      case Direction::kForward:
        now.before_backward += share;
        break;
      case Direction::kBackward:
        now = {now.before_backward - share, now.before_weight_gradient + deferred};
        break;
      case Direction::kWeightGradient:
        now.before_weight_gradient -= share;
        break;
    }
    if (std::pair(sum(now), now.before_backward) >
        std::pair(sum(most_activations), most_activations.before_backward))
      most_activations = now;
    if (std::pair(now.before_weight_gradient, sum(now)) >
        std::pair(most_deferred.before_weight_gradient, sum(most_deferred)))
      most_deferred = now;
  }
  return {most_activations, most_deferred};
}

CutLink LinkBetween(const VirtualMesh& a, const VirtualMesh& b) {
  const Cluster& cluster = a.cluster();
  const double inside = 1 / cluster.inside_host.bytes_per_second;
  if (a.host(0) == b.host(b.size() - 1) && a.host(a.size() - 1) == b.host(0))
    return {cluster.inside_host.latency_seconds, inside, 0};
  const auto hosts =
      static_cast<double>(std::min(a.devices_per_host().size(), b.devices_per_host().size()));
  return {cluster.between_hosts.latency_seconds, inside,
          1 / (hosts * cluster.between_hosts.bytes_per_second)};
}

}  // namespace

double Score(double seconds, double bytes) {
  return seconds * std::pow(std::max(bytes, 1.0), 0.01);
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
    for (const std::vector<Pass>& order : entry->second.orders)
      entry->second.peaks.push_back(PeaksOf(order, shape));
  }
  return entry->second;
}

std::optional<MeshChoice> Estimator::Shard(const Candidate::Mesh& mesh, int microbatches) {
  VirtualMesh devices = PartOf(mesh_, mesh.devices);
  const bool is_alone = devices.size() == 1;
  const ShardedChain* sharding =
      search_.Solve({.rows = devices.size() / mesh.columns,
                     .columns = mesh.columns,
                     .microbatch_rows = CeilDiv(request_.batch, microbatches),
                     .state = is_alone ? StateSharding::kNone : mesh.state,
                     .thrift = is_alone ? 0 : mesh.thrift,
                     .device = WeakestDevice(devices),
                     .links = GroupLinks(devices, mesh.columns)});
  if (sharding == nullptr) return std::nullopt;
  return MeshChoice{std::move(devices), sharding};
}

std::vector<StageSlot> Estimator::SlotsOf(const Candidate& candidate, const Pipeline& pipeline) {
  const PipelineShape& shape = pipeline.shape;
  const Sample& sample = SampleOf(shape, kSettledRounds);
  std::vector<StageSlot> slots;
  for (int stage = 0; stage < shape.stages; ++stage) {
    const int mesh = shape.MeshOf(stage);
    const MeshChoice& choice = pipeline.meshes[mesh];
    const double limit = static_cast<double>(choice.setting().device.memory_bytes) /
                         candidate.meshes[mesh].memory_scale;
    StageSlot& slot = slots.emplace_back(
        StageSlot{choice.sharding, sample.peaks[mesh], limit * shape.meshes / shape.stages});
    if (shape.schedule == Schedule::kGPipe)
      slot.peaks = {{static_cast<double>(shape.microbatches), 0}};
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
  std::vector<double> work(pipeline.shape.meshes);
  std::vector<double> traffic(pipeline.shape.meshes);
  for (int stage = 0; stage < pipeline.shape.stages; ++stage) {
    const StageTimes& times = pipeline.times[stage];
    const int mesh = pipeline.shape.MeshOf(stage);
    pace = std::max(
        {pace, work[mesh] += times.forward + times.backward, traffic[mesh] += times.transfer});
  }
  return seconds + left * pace;
}

std::optional<Estimate> Estimator::Complete(const Candidate& candidate) {
  Estimate estimate = {candidate, {request_.batch, candidate.shape()}};
  Pipeline& pipeline = estimate.pipeline;
  for (const Candidate::Mesh& mesh : candidate.meshes) {
    std::optional<MeshChoice> choice = Shard(mesh, candidate.microbatches);
    if (!choice) return std::nullopt;
    pipeline.meshes.push_back(*std::move(choice));
  }
  const std::vector<StageSlot> slots = SlotsOf(candidate, pipeline);
  const std::vector<int> cuts = given_cuts_.empty() ? CutStages(costs_, slots) : given_cuts_;
  std::vector<double> once(pipeline.meshes.size());
  for (int stage = 0; stage < candidate.stages; ++stage) {
    const int mesh = pipeline.shape.MeshOf(stage);
    const auto [price, recomputed_end, bytes] =
        costs_.Fit(slots[stage], cuts[stage], cuts[stage + 1]);
    pipeline.stages.push_back({{chain_.places[cuts[stage]], chain_.places[cuts[stage + 1]]},
                               chain_.places[recomputed_end]});
    pipeline.times.push_back(
        {price.forward, price.backward + price.weight_gradient, price.weight_gradient,
         stage == 0 ? 0 : StageCosts::TransferSeconds(slots[stage], cuts[stage])});
    pipeline.meshes[mesh].estimated_bytes += bytes * candidate.meshes[mesh].memory_scale;
    once[mesh] += price.once;
    estimate.saves_memory |= recomputed_end > cuts[stage];
  }
  for (const MeshChoice& mesh : pipeline.meshes) {
    const auto limit = static_cast<double>(mesh.setting().device.memory_bytes);
    if (limit > 0) estimate.fullness = std::max(estimate.fullness, mesh.estimated_bytes / limit);
  }
  // Unequal microbatches were priced as the largest.
  const double filled =
      static_cast<double>(request_.batch) /
      static_cast<double>(CeilDiv(request_.batch, candidate.microbatches) * candidate.microbatches);
  pipeline.estimated_seconds = PassSeconds(pipeline) * (1 + filled) / 2 + std::ranges::max(once) +
                               mesh_.cluster().step_overhead_seconds;
  return estimate;
}

}  // namespace pipeshard
