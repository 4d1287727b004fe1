#include "pipeshard/compiler/finalists.h"

#include <algorithm>
#include <set>

#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/lowering/lower.h"
#include "pipeshard/compiler/sharding/partition.h"
#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/simulate.h"

namespace pipeshard {
namespace {

constexpr size_t kMostFinalists = 6;
// A candidate is lowered only if its estimate is within this factor of the best.
constexpr double kClose = 1.15;
// Once a plan fits, no further one is begun after this many nodes and passes. It bounds the time of
// a large search, without a clock, so that the same inputs still give the same plan.
constexpr int64_t kMostEffort = 250'000;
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
    const auto needed = static_cast<double>(ArenaBytes(finalist.plan.meshes(mesh)));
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
    if (mesh.memory_bytes() == 0) continue;
    finalist.fullness = std::max(finalist.fullness, static_cast<double>(ArenaBytes(mesh)) /
                                                        static_cast<double>(mesh.memory_bytes()));
  }
  if (finalist.fullness <= 1)
    finalist.plan.set_predicted_step_seconds(Simulate(finalist.plan, cluster_).step_seconds);
  return finalist;
}

void Finalists::Enter(Finalist finalist) {
  const PipelineShape& shape = finalist.estimate.pipeline.shape;
  effort_ += module_.node_count() + int64_t{shape.stages} * shape.microbatches;
  built_.insert(finalist.estimate.pipeline.Describe(chain_));
  if (finalist.fullness <= 1) {
    proto::RunnerUp& entry = simulated_.emplace_back();
    entry.set_description(finalist.estimate.pipeline.Describe(chain_));
    entry.set_predicted_step_seconds(finalist.plan.predicted_step_seconds());
    entry.set_simulated(true);
  }
  if (!best_ || RankOf(finalist) < RankOf(*best_)) best_ = std::move(finalist);
}

// An estimate that was too low must be corrected to fit. One that was too high may recompute less.
void Finalists::BuildAndRefit(Estimate estimate) {
  constexpr double kMarginStep = 0.01;
  constexpr double kWorthwhileGain = 0.995;
  for (int refit = 1;; ++refit) {
    Finalist finalist = Build(estimate);
    const bool fits = finalist.fullness <= 1;
    const Candidate corrected = Corrected(finalist, 1 + kMarginStep * refit);
    Enter(std::move(finalist));
    if (refit > kMostRefits || (fits && !estimate.saves_memory)) return;
    Estimate next = estimator_.Complete(corrected).value();
    if (!next.fits() || (fits && next.pipeline.estimated_seconds >
                                     kWorthwhileGain * estimate.pipeline.estimated_seconds))
      return;
    estimate = std::move(next);
  }
}

void Finalists::Consider(const std::vector<Estimate>& estimates) {
  std::set<std::string> seen;
  for (const Estimate& estimate : estimates) {
    const bool has_fit = best_ && best_->fullness <= 1;
    const Estimate& first = estimates.front();
    const bool is_close = estimate.fits() ? estimate.pipeline.estimated_seconds <=
                                                    kClose * first.pipeline.estimated_seconds ||
                                                !has_fit
                                          : estimate.fullness <= kClose || seen.empty();
    if (seen.size() == kMostFinalists || (has_fit && (effort_ > kMostEffort || !estimate.fits())) ||
        !is_close)
      return;
    if (seen.insert(estimate.pipeline.Describe(chain_)).second) BuildAndRefit(estimate);
  }
}

void Finalists::AddRunnersUp(const std::vector<Estimate>& estimates) {
  std::vector<proto::RunnerUp> rivals = simulated_;
  std::ranges::stable_sort(rivals, {}, &proto::RunnerUp::predicted_step_seconds);
  for (const Estimate& estimate : estimates) {
    if (!estimate.fits()) break;
    if (built_.contains(estimate.pipeline.Describe(chain_))) continue;
    rivals.emplace_back().set_description(estimate.pipeline.Describe(chain_));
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
