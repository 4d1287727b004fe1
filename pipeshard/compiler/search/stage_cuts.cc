#include "pipeshard/compiler/search/stage_cuts.h"

#include <algorithm>
#include <cmath>

namespace pipeshard {
namespace {

constexpr int kHalvings = 14;
// How far a cut may move from its balanced place to find a narrow one.
constexpr int kReach = 5;
// Any excess of memory is worse than any imbalance.
constexpr double kExcessPenalty = 1000;
// Transfers overlap the passes, but delay the neighbour.
constexpr double kExposedTraffic = 0.5;

class Cutter {
 public:
  Cutter(const StageCosts& costs, const std::vector<StageSlot>& stages)
      : costs_(costs), stages_(stages) {}

  // The cuts with the fastest slowest stage, blind to traffic.
  std::vector<int> Balance() {
    std::vector<int> best = EvenCuts(costs_, count());
    scale_ = 0;
    for (int stage = 0; stage < count(); ++stage)
      scale_ = std::max(scale_, Burden(stage, best[stage], best[stage + 1]));
    double too_little = scale_ / (kExcessPenalty * kExcessPenalty);
    for (int halving = 0; halving < kHalvings; ++halving) {
      const double cap = std::sqrt(too_little * scale_);
      std::vector<int> cuts = Fill(cap);
      (cuts.empty() ? too_little : scale_) = cap;
      if (!cuts.empty()) best = std::move(cuts);
    }
    return best;
  }

  // The best cuts near the given ones.
  std::vector<int> Polish(const std::vector<int>& near) const {
    std::vector<std::vector<Choice>> best = {{{.place = 0, .penalty = 0}}};
    for (int stage = 0; stage < count(); ++stage) {
      const int reach = stage + 1 == count() ? 0 : kReach;
      std::vector<Choice> choices;
      for (int place = std::max(near[stage + 1] - reach, 1);
           place <= std::min(near[stage + 1] + reach, costs_.end()); ++place) {
        choices.push_back(BestEndingAt(stage, place, best.back()));
      }
      best.push_back(std::move(choices));
    }
    std::vector<int> cuts(near.size());
    size_t chosen = 0;
    for (int stage = count(); stage > 0; --stage) {
      cuts[stage] = best[stage][chosen].place;
      chosen = best[stage][chosen].previous;
    }
    return cuts;
  }

 private:
  struct Choice {
    int place = 0;
    double penalty = INFINITY;
    size_t previous = 0;
    double burden = 0;  // Of the stage that ends here.
  };

  int count() const { return static_cast<int>(stages_.size()); }

  double Burden(int stage, int begin, int end) const {
    constexpr double kLeastSeconds = 1e-9;
    const StageSlot& slot = stages_[stage];
    const StageFit fit = costs_.Fit(slot, begin, end);
    const bool overflows = slot.byte_limit > 0 && fit.bytes > slot.byte_limit;
    if (!overflows) return std::max(fit.price.seconds(), kLeastSeconds);
    return kExcessPenalty * fit.bytes / slot.byte_limit *
           (stages_[0].sharding->places.back().before.seconds() + kLeastSeconds);
  }

  // Each stage takes all that it can under the cap. Empty if that does not reach the end.
  std::vector<int> Fill(double cap) const {
    std::vector<int> cuts = {0};
    for (int stage = 0; stage < count(); ++stage) {
      int low = cuts.back();
      for (int high = costs_.end() - (count() - 1 - stage); low < high;) {
        const int middle = (low + high + 1) / 2;
        if (Burden(stage, cuts.back(), middle) <= cap) {
          low = middle;
        } else {
          high = middle - 1;
        }
      }
      if (low == cuts.back()) return {};
      cuts.push_back(low);
    }
    return cuts.back() == costs_.end() ? cuts : std::vector<int>();
  }

  // A high power ranks by the slowest stage, and still balances the others.
  double Penalty(double seconds) const {
    double power = std::min(seconds / scale_, 1e8);
    for (int squarings = 0; squarings < 5; ++squarings) power *= power;
    return power;
  }

  Choice BestEndingAt(int stage, int place, const std::vector<Choice>& earlier) const {
    Choice choice = {place};
    const double out =
        stage + 1 < count() ? StageCosts::TransferSeconds(stages_[stage + 1], place) : 0;
    for (size_t i = 0; i < earlier.size() && earlier[i].place < place; ++i) {
      const double in =
          stage > 0 ? StageCosts::TransferSeconds(stages_[stage], earlier[i].place) : 0;
      const double burden = Burden(stage, earlier[i].place, place);
      // Two neighbours have two microbatches between them, which must also go there and back.
      const double pace_of_pair = (earlier[i].burden + burden) / 2 + in;
      const double penalty = earlier[i].penalty + Penalty(burden + kExposedTraffic * (in + out)) +
                             Penalty(pace_of_pair);
      if (penalty < choice.penalty) choice = {place, penalty, i, burden};
    }
    return choice;
  }

  const StageCosts& costs_;
  const std::vector<StageSlot>& stages_;
  double scale_ = 1;  // The least cap that is known to do.
};

}  // namespace

std::vector<int> EvenCuts(const StageCosts& costs, int stages) {
  std::vector<int> cuts = {0};
  for (const Interval& run : SplitEvenly(costs.end(), stages))
    cuts.push_back(static_cast<int>(run.end));
  return cuts;
}

std::vector<int> CutStages(const StageCosts& costs, const std::vector<StageSlot>& stages) {
  if (stages.size() == 1) return {0, costs.end()};
  Cutter cutter(costs, stages);
  return cutter.Polish(cutter.Balance());
}

}  // namespace pipeshard
