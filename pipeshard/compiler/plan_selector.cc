#include "pipeshard/compiler/plan_selector.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <ranges>
#include <set>

#include "absl/strings/str_format.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/describe.h"
#include "pipeshard/compiler/lowering/lower.h"
#include "pipeshard/compiler/nothing_fits.h"
#include "pipeshard/compiler/partition/partition.h"
#include "pipeshard/plan/cost/simulate.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr int kMostBuilds = 20;
constexpr int kMostWaiting = 100;
// A candidate is lowered only if its estimate is within this factor of the best.
constexpr double kClose = 1.12;
// Once a plan fits, no further one is built that would take the sum of EffortOf beyond this, with
// some more for each device. It bounds the time of a large search without a clock, so that the same
// inputs still give the same plan.
constexpr int64_t kMostEffort = 120'000;
constexpr int64_t kEffortForADevice = 5;
// The same on every machine, so that the plan is too.
constexpr size_t kBuildsAtOnce = 2;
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
  if (lowered.fullness > 1) return lowered;
  const Simulation simulation = Simulate(lowered.plan, cluster_);
  lowered.plan.set_predicted_step_seconds(simulation.step_seconds);
  for (const MeshId mesh : pipeline.meshes.ids()) {
    const Simulation::MeshTimes& times = simulation.meshes[mesh.value()];
    const double share =
        static_cast<double>(pipeline.meshes[mesh].devices.size()) / pipeline.CountDevices();
    lowered.times.compute += share * times.compute_seconds;
    lowered.times.collectives += share * times.collective_seconds;
    lowered.times.idle += share * times.idle_seconds;
  }
  return lowered;
}

void PlanSelector::Enter(LoweredPlan lowered) {
  built_.push_back(RivalOf(lowered));
  if (lowered.fullness <= 1) {
    const double error =
        lowered.plan.predicted_step_seconds() / lowered.estimate.pipeline.estimated_seconds;
    double& least = errors_.try_emplace(OutlineOf(lowered.estimate.candidate), error).first->second;
    least = std::min(least, error);
  }
  if (!best_ || RankOf(lowered) < RankOf(*best_)) best_ = std::move(lowered);
}

// Estimates of one job err much alike, and those of one outline more so.
double PlanSelector::ExpectedSeconds(const Estimate& estimate) const {
  if (errors_.empty()) return estimate.pipeline.estimated_seconds;
  const double least =
      std::ranges::min_element(errors_, {}, [](const auto& each) { return each.second; })->second;
  const auto own = errors_.find(OutlineOf(estimate.candidate));
  return estimate.pipeline.estimated_seconds *
         (own == errors_.end() ? least : std::sqrt(least * own->second));
}

// Roughly in proportion to the time that it takes to build.
int64_t PlanSelector::EffortOf(const Estimate& estimate) const {
  constexpr int64_t kOfAPass = 3;
  const PipelineShape& shape = estimate.pipeline.shape;
  return module_.node_count() + kOfAPass * shape.stages * shape.microbatches +
         estimate.pipeline.CountDevices();
}

bool PlanSelector::CanAfford(const Estimate& estimate) const {
  const int devices =
      std::reduce(cluster_.devices_per_host.begin(), cluster_.devices_per_host.end());
  return effort_ + EffortOf(estimate) <= kMostEffort + kEffortForADevice * devices;
}

bool PlanSelector::IsWorthBuilding(const Estimate& estimate) const {
  if (!has_fit()) return !best_ || estimate.fullness <= kClose;
  return estimate.fits() && CanAfford(estimate) &&
         std::min(estimate.pipeline.estimated_seconds, ExpectedSeconds(estimate)) <=
             kClose * best_->plan.predicted_step_seconds();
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

// Takes the entries for the next round of builds out of `open`.
std::vector<PlanSelector::Entry> PlanSelector::NextRound(std::vector<Entry>& open) {
  std::vector<Entry> round;
  while (!open.empty() && round.size() < kBuildsAtOnce) {
    // While nothing fits, one of each round is the candidate that was corrected most often.
    const bool is_urgent = !has_fit() && round.empty();
    const auto next = std::ranges::min_element(open, {}, [&](const Entry& entry) {
      return std::pair(is_urgent ? -entry.refits : 0,
                       entry.estimate.RankIf(ExpectedSeconds(entry.estimate)));
    });
    // The first round's first may be all that it takes.
    if (!IsWorthBuilding(next->estimate) ||
        (!best_ && !round.empty() && !CanAfford(next->estimate)))
      break;
    effort_ += EffortOf(next->estimate);
    round.push_back(std::move(*next));
    open.erase(next);
  }
  return round;
}

void PlanSelector::Consider(const std::vector<Estimate>& estimates) {
  std::vector<Entry> open;
  for (const Estimate& estimate : estimates) {
    const bool is_same_plan = !open.empty() && open.back().estimate.rank() == estimate.rank();
    if (!is_same_plan && std::ssize(open) < kMostWaiting) open.push_back({estimate});
  }
  for (size_t builds = 0; builds < kMostBuilds; builds += kBuildsAtOnce) {
    const std::vector<Entry> round = NextRound(open);
    std::vector<std::future<LoweredPlan>> plans;
    for (const Entry& entry : round) {
      plans.push_back(std::async(plans.empty() ? std::launch::deferred : std::launch::async,
                                 [&] { return Build(entry.estimate); }));
    }
    std::vector<LoweredPlan> built(plans.size());
    std::ranges::transform(plans, built.begin(), &std::future<LoweredPlan>::get);
    for (size_t i = 0; i < round.size(); ++i) {
      if (std::optional<Estimate> again = Refit(built[i], round[i].refits + 1))
        open.push_back({*std::move(again), round[i].refits + 1});
      Enter(std::move(built[i]));
    }
  }
}

PlanSelector::Rival PlanSelector::RivalOf(const Estimate& estimate) const {
  const Pipeline& pipeline = estimate.pipeline;
  return {pipeline.Describe(chain_), pipeline.estimated_times, /*is_simulated=*/false,
          estimate.fullness,         pipeline.CountDevices(),  pipeline.RecomputedBlocks(chain_)};
}

PlanSelector::Rival PlanSelector::RivalOf(const LoweredPlan& lowered) const {
  Rival rival = RivalOf(lowered.estimate);
  rival.fullness = lowered.fullness;
  rival.is_simulated = lowered.fullness <= 1;
  if (rival.is_simulated) rival.times = lowered.times;
  return rival;
}

// Both are simulated, or both estimated.
std::string PlanSelector::WhyItLost(const Rival& rival, const Rival& best) {
  if (rival.fullness > 1)
    return absl::StrFormat("needs %.0f%% of the memory", std::ceil(100 * rival.fullness));
  if (rival.times.seconds() <= best.times.seconds())
    return rival.is_simulated ? "needs more memory, for hardly any gain"
                              : "too close to tell; not simulated";
  const char* const work = rival.devices < best.devices         ? "in kernels, on fewer devices"
                           : rival.recomputed > best.recomputed ? "in kernels, which recompute more"
                                                                : "in kernels";
  const auto [seconds, where] = std::max<std::pair<double, absl::string_view>>(
      {{rival.times.compute - best.times.compute, work},
       {rival.times.collectives - best.times.collectives, "in collectives"},
       {rival.times.idle - best.times.idle, "waiting for other stages"}});
  return absl::StrCat(FormatSeconds(seconds), " more ", where);
}

void PlanSelector::AddRunnersUp(const std::vector<Estimate>& estimates) {
  std::vector<Rival> rivals = built_;
  std::ranges::stable_sort(rivals, {}, [](const Rival& rival) {
    return std::pair(!rival.is_simulated, rival.times.seconds());
  });
  std::pair<double, double> last_rank;
  for (const Estimate& estimate : estimates) {
    if (!estimate.fits() || std::ssize(rivals) > kMostRunnersUp + std::ssize(built_) * 2) break;
    if (std::exchange(last_rank, estimate.rank()) != estimate.rank())
      rivals.push_back(RivalOf(estimate));
  }
  const Rival simulated = RivalOf(best());
  const Rival estimated = RivalOf(best().estimate);
  std::set<std::string> seen = {simulated.description};
  for (const Rival& rival : rivals) {
    if (best().plan.runners_up_size() == kMostRunnersUp || !seen.insert(rival.description).second)
      continue;
    proto::RunnerUp& entry = *best().plan.add_runners_up();
    entry.set_description(rival.description);
    entry.set_predicted_step_seconds(rival.times.seconds());
    entry.set_simulated(rival.is_simulated);
    entry.set_reason(WhyItLost(rival, rival.is_simulated ? simulated : estimated));
  }
}

}  // namespace pipeshard
