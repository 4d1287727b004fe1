// The end of the search. The best estimates are lowered to real plans, which gives their exact
// memory, and the simulator picks among those that fit.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pipeshard/compiler/search/estimator.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct LoweredPlan {
  Estimate estimate;
  proto::Plan plan;
  double fullness = 0;   // As in Estimate, but exact.
  StepTimes times = {};  // Simulated, if it fits.
};

class PlanSelector {
 public:
  // `job` has what all plans of the job share. All arguments must outlive it.
  PlanSelector(const Module& module, const Chain& chain, const ShardingSearch& search,
               Estimator& estimator, const Cluster& cluster, const proto::Plan& job)
      : module_(module),
        chain_(chain),
        search_(search),
        estimator_(estimator),
        cluster_(cluster),
        job_(job) {}

  // The estimates come best first.
  void Consider(const std::vector<Estimate>& estimates);
  // The fastest that fits, or else the leanest. Consider must have been given an estimate.
  LoweredPlan& best() { return best_.value(); }
  // Whether there is effort left to build such a plan.
  bool CanAfford(const Estimate& estimate) const;
  // The best's rivals, simulated ones first, each with why it lost.
  void AddRunnersUp(const std::vector<Estimate>& estimates);

 private:
  // What is remembered of a plan.
  struct Rival {
    std::string description;
    StepTimes times;
    bool is_simulated = false;
    double fullness = 0;
    int devices = 0;
    int64_t recomputed = 0;
  };

  struct Entry {
    Estimate estimate;
    int refits = 0;
  };

  std::vector<Entry> NextRound(std::vector<Entry>& open);
  Rival RivalOf(const Estimate& estimate) const;
  Rival RivalOf(const LoweredPlan& lowered) const;
  static std::string WhyItLost(const Rival& rival, const Rival& best);
  LoweredPlan Build(const Estimate& estimate) const;
  void Enter(LoweredPlan lowered);
  bool has_fit() const { return best_ && best_->fullness <= 1; }
  int64_t EffortOf(const Estimate& estimate) const;
  double ExpectedSeconds(const Estimate& estimate) const;
  bool IsWorthBuilding(const Estimate& estimate) const;
  std::optional<Estimate> Refit(const LoweredPlan& lowered, int refits);

  const Module& module_;
  const Chain& chain_;
  const ShardingSearch& search_;
  Estimator& estimator_;
  const Cluster& cluster_;
  const proto::Plan& job_;
  std::optional<LoweredPlan> best_;
  std::vector<Rival> built_;
  std::map<Outline, double> errors_;  // The least ratio of a simulated step to its estimate.
  int64_t effort_ = 0;
};

}  // namespace pipeshard
