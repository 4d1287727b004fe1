#include "pipeshard/compiler/plan_selector.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/lowering/lower.h"
#include "pipeshard/compiler/partition/partition.h"
#include "pipeshard/plan/cost/simulate.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr int kMostBuilds = 20;
// A candidate is lowered only if its estimate is within this factor of the best.
constexpr double kClose = 1.12;
// Once a plan fits, no further one is begun after this many nodes and passes, for up to 64 devices.
// It bounds the time of a large search without a clock, so that the same inputs still give the same
// plan.
constexpr double kMostEffort = 100'000;
// While nothing fits after this many builds, a corrected candidate goes before any fresh one.
constexpr int kPatientBuilds = 3;
constexpr int kMostRefits = 4;
constexpr int kMostRunnersUp = 5;

double PeakBytes(const proto::Plan& plan) {
  int64_t bytes = 0;
  for (const proto::Mesh& mesh : plan.meshes()) bytes = std::max(bytes, ArenaBytes(mesh));
  return static_cast<double>(bytes);
}

std::pair<double, double> RankOf(const LoweredPlan& lowered) {
  return {std::max(lowered.fullness, 1.0),
          Score(lowered.plan.predicted_step_seconds(), PeakBytes(lowered.plan))};
}

// The candidate again, with each mesh's estimate of memory corrected by what it turned out to need.
Candidate Corrected(const LoweredPlan& lowered, double margin) {
  Candidate candidate = lowered.estimate.candidate;
  for (const MeshId mesh : candidate.meshes.ids()) {
    const auto needed = static_cast<double>(DeviceBytes(MeshOf(lowered.plan, mesh)));
    candidate.meshes[mesh].memory_scale *=
        margin * needed / std::max(lowered.estimate.pipeline.meshes[mesh].estimated_bytes, 1.0);
  }
  return candidate;
}

}  // namespace

LoweredPlan PlanSelector::Build(const Estimate& estimate) const {
  LoweredPlan lowered = {estimate, job_};
  const Pipeline& pipeline = estimate.pipeline;
  DescribePipeline(module_, chain_, pipeline, search_, lowered.plan);
  Lower(module_, pipeline, Partition(module_, chain_, pipeline, search_), lowered.plan);
  for (const proto::Mesh& mesh : lowered.plan.meshes()) {
    lowered.fullness = std::max(lowered.fullness, FullnessOf(mesh));
  }
  if (lowered.fullness <= 1)
    lowered.plan.set_predicted_step_seconds(Simulate(lowered.plan, cluster_).step_seconds);
  return lowered;
}

void PlanSelector::Enter(LoweredPlan lowered) {
  const PipelineShape& shape = lowered.estimate.pipeline.shape;
  effort_ += module_.node_count() + int64_t{shape.stages} * shape.microbatches;
  const std::string description = lowered.estimate.pipeline.Describe(chain_);
  built_.insert(description);
  if (lowered.fullness <= 1) {
    proto::RunnerUp& entry = simulated_.emplace_back();
    entry.set_description(description);
    entry.set_predicted_step_seconds(lowered.plan.predicted_step_seconds());
    entry.set_simulated(true);
  }
  if (!best_ || RankOf(lowered) < RankOf(*best_)) best_ = std::move(lowered);
}

bool PlanSelector::IsWorthBuilding(const Estimate& estimate) const {
  if (!has_fit()) return !best_ || estimate.fullness <= kClose;
  const double devices =
      std::reduce(cluster_.devices_per_host.begin(), cluster_.devices_per_host.end(), 0.0);
  return estimate.fits() &&
         static_cast<double>(effort_) < kMostEffort * std::sqrt(std::max(devices / 64, 1.0)) &&
         estimate.pipeline.estimated_seconds <= kClose * best_->estimate.pipeline.estimated_seconds;
}

// An estimate that was too low must be corrected to fit. One that was too high may recompute less.
std::optional<Estimate> PlanSelector::Refit(const LoweredPlan& lowered, int refits) {
  constexpr double kMarginStep = 0.005;
  constexpr double kWorthwhileGain = 0.995;
  const bool fits = lowered.fullness <= 1;
  if (refits > kMostRefits || (fits && !lowered.estimate.saves_memory)) return std::nullopt;
  Estimate next =
      estimator_.Complete(Corrected(lowered, 1 + kMarginStep * refits * refits)).value();
  const bool gains = next.pipeline.estimated_seconds <
                     kWorthwhileGain * lowered.estimate.pipeline.estimated_seconds;
  return next.fits() && (!fits || gains) ? std::optional(std::move(next)) : std::nullopt;
}

void PlanSelector::Consider(const std::vector<Estimate>& estimates) {
  struct Entry {
    Estimate estimate;
    int refits = 0;
  };
  std::vector<Entry> open;
  for (const Estimate& estimate : estimates) {
    const bool is_same_plan = !open.empty() && open.back().estimate.rank() == estimate.rank();
    if (!is_same_plan && std::ssize(open) < kMostBuilds) open.push_back({estimate});
  }
  for (int builds = 0; builds < kMostBuilds && !open.empty(); ++builds) {
    const bool is_urgent = !has_fit() && builds >= kPatientBuilds;
    const auto next = std::ranges::min_element(open, {}, [&](const Entry& entry) {
      return std::pair(is_urgent ? -entry.refits : 0, entry.estimate.rank());
    });
    const Entry entry = std::move(*next);
    open.erase(next);
    if (!IsWorthBuilding(entry.estimate)) return;
    LoweredPlan lowered = Build(entry.estimate);
    if (std::optional<Estimate> again = Refit(lowered, entry.refits + 1))
      open.push_back({*std::move(again), entry.refits + 1});
    Enter(std::move(lowered));
  }
}

void PlanSelector::AddRunnersUp(const std::vector<Estimate>& estimates) {
  std::vector<proto::RunnerUp> rivals = simulated_;
  std::ranges::stable_sort(rivals, {}, &proto::RunnerUp::predicted_step_seconds);
  std::pair<double, double> last_rank;
  for (const Estimate& estimate : estimates) {
    if (!estimate.fits()) break;
    if (std::exchange(last_rank, estimate.rank()) == estimate.rank()) continue;
    const std::string description = estimate.pipeline.Describe(chain_);
    if (built_.contains(description)) continue;
    rivals.emplace_back().set_description(description);
    rivals.back().set_predicted_step_seconds(estimate.pipeline.estimated_seconds);
  }
  std::set<std::string> seen = {best().estimate.pipeline.Describe(chain_)};
  for (proto::RunnerUp& rival : rivals) {
    if (best().plan.runners_up_size() < kMostRunnersUp && seen.insert(rival.description()).second) {
      *best().plan.add_runners_up() = std::move(rival);
    }
  }
}

}  // namespace pipeshard
