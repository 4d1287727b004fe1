#include "pipeshard/compiler/finalists.h"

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

std::pair<double, double> RankOf(const Finalist& finalist) {
  return {std::max(finalist.fullness, 1.0),
          Score(finalist.plan.predicted_step_seconds(), PeakBytes(finalist.plan))};
}

// The candidate again, with each mesh's estimate of memory corrected by what it turned out to need.
Candidate Corrected(const Finalist& finalist, double margin) {
  Candidate candidate = finalist.estimate.candidate;
  for (int mesh = 0; mesh < finalist.plan.meshes_size(); ++mesh) {
    const auto needed = static_cast<double>(DeviceBytes(finalist.plan.meshes(mesh)));
    candidate.meshes[mesh].memory_scale *=
        margin * needed / std::max(finalist.estimate.pipeline.meshes[mesh].estimated_bytes, 1.0);
  }
  return candidate;
}

}  // namespace

Finalist Finalists::Build(const Estimate& estimate) const {
  Finalist finalist = {estimate, job_};
  const Pipeline& pipeline = estimate.pipeline;
  DescribePipeline(module_, chain_, pipeline, search_, finalist.plan);
  Lower(module_, pipeline, Partition(module_, chain_, pipeline, search_), finalist.plan);
  for (const proto::Mesh& mesh : finalist.plan.meshes()) {
    finalist.fullness = std::max(finalist.fullness, FullnessOf(mesh));
  }
  if (finalist.fullness <= 1)
    finalist.plan.set_predicted_step_seconds(Simulate(finalist.plan, cluster_).step_seconds);
  return finalist;
}

void Finalists::Enter(Finalist finalist) {
  const PipelineShape& shape = finalist.estimate.pipeline.shape;
  effort_ += module_.node_count() + int64_t{shape.stages} * shape.microbatches;
  const std::string description = finalist.estimate.pipeline.Describe(chain_);
  built_.insert(description);
  if (finalist.fullness <= 1) {
    proto::RunnerUp& entry = simulated_.emplace_back();
    entry.set_description(description);
    entry.set_predicted_step_seconds(finalist.plan.predicted_step_seconds());
    entry.set_simulated(true);
  }
  if (!best_ || RankOf(finalist) < RankOf(*best_)) best_ = std::move(finalist);
}

bool Finalists::IsWorthBuilding(const Estimate& estimate) const {
  if (!has_fit()) return !best_ || estimate.fullness <= kClose;
  const double devices =
      std::reduce(cluster_.devices_per_host.begin(), cluster_.devices_per_host.end(), 0.0);
  return estimate.fits() &&
         static_cast<double>(effort_) < kMostEffort * std::sqrt(std::max(devices / 64, 1.0)) &&
         estimate.pipeline.estimated_seconds <= kClose * best_->estimate.pipeline.estimated_seconds;
}

// An estimate that was too low must be corrected to fit. One that was too high may recompute less.
std::optional<Estimate> Finalists::Refit(const Finalist& finalist, int refits) {
  constexpr double kMarginStep = 0.005;
  constexpr double kWorthwhileGain = 0.995;
  const bool fits = finalist.fullness <= 1;
  if (refits > kMostRefits || (fits && !finalist.estimate.saves_memory)) return std::nullopt;
  Estimate next =
      estimator_.Complete(Corrected(finalist, 1 + kMarginStep * refits * refits)).value();
  const bool gains = next.pipeline.estimated_seconds <
                     kWorthwhileGain * finalist.estimate.pipeline.estimated_seconds;
  return next.fits() && (!fits || gains) ? std::optional(std::move(next)) : std::nullopt;
}

void Finalists::Consider(const std::vector<Estimate>& estimates) {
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
    Finalist finalist = Build(entry.estimate);
    if (std::optional<Estimate> again = Refit(finalist, entry.refits + 1))
      open.push_back({*std::move(again), entry.refits + 1});
    Enter(std::move(finalist));
  }
}

void Finalists::AddRunnersUp(const std::vector<Estimate>& estimates) {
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
