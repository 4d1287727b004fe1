#include "pipeshard/compiler/search/stage_cuts.h"

#include <algorithm>
#include <cmath>

namespace pipeshard {
namespace {

// The places that are tried for each cut. This bounds the search for a graph of any size.
constexpr int kPlacesPerCut = 128;

// Cuts that share the work by each stage's speed, blind to traffic. The ends count as cuts.
std::vector<int> EvenCuts(const ChainCosts& costs, const std::vector<StageSlot>& stages) {
  const auto work_before = [&](int link) {
    return costs.ForwardSeconds({0, link}, stages[0].rows) +
           costs.BackwardSeconds({0, link}, stages[0].rows);
  };
  double total_speed = 0;
  for (const StageSlot& stage : stages) total_speed += 1 / static_cast<double>(stage.rows);
  std::vector<int> cuts = {0};
  double speed = 0;
  const int count = static_cast<int>(stages.size());
  for (int stage = 1; stage < count; ++stage) {
    speed += 1 / static_cast<double>(stages[stage - 1].rows);
    const double share = work_before(costs.size()) * speed / total_speed;
    int cut = cuts.back() + 1;
    while (cut < costs.size() - (count - stage) && work_before(cut) < share) ++cut;
    cuts.push_back(cut);
  }
  cuts.push_back(costs.size());
  return cuts;
}

// The even cut, and the narrowest place of each stretch between its neighbours.
std::vector<int> PlacesAround(const ChainCosts& costs, const std::vector<int>& even, size_t cut,
                              int64_t rows) {
  std::vector<int> places = {even[cut]};
  const int first = even[cut - 1] + 1;
  for (const Interval& stretch : SplitEvenly(even[cut + 1] - first, kPlacesPerCut)) {
    if (stretch.size() == 0) break;
    int narrowest = first + static_cast<int>(stretch.begin);
    for (int place = narrowest; place < first + stretch.end; ++place) {
      if (costs.CrossingBytes(place, rows) < costs.CrossingBytes(narrowest, rows)) {
        narrowest = place;
      }
    }
    places.push_back(narrowest);
  }
  return places;
}

double StageSeconds(const ChainCosts& costs, const std::vector<StageSlot>& stages, size_t stage,
                    Interval links) {
  const int64_t rows = stages[stage].rows;
  double seconds = costs.ForwardSeconds(links, rows) + costs.BackwardSeconds(links, rows);
  const auto add_traffic = [&](size_t later_stage, int64_t link) {
    if (later_stage == 0 || later_stage == stages.size()) return;
    seconds += 2 * TransferSeconds(stages[later_stage].link,
                                   costs.CrossingBytes(static_cast<int>(link), rows));
  };
  add_traffic(stage, links.begin);
  add_traffic(stage + 1, links.end);
  return seconds;
}

struct Choice {
  int place = 0;
  double penalty = INFINITY;
  size_t previous = 0;
};

}  // namespace

std::vector<Interval> CutStages(const ChainCosts& costs, const std::vector<StageSlot>& stages) {
  const std::vector<int> even = EvenCuts(costs, stages);
  std::vector<std::vector<Choice>> best = {{{.place = 0, .penalty = 0}}};
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    std::vector<Choice> choices;
    for (int place : stage + 1 == stages.size()
                         ? std::vector{costs.size()}
                         : PlacesAround(costs, even, stage + 1, stages[stage].rows)) {
      Choice& choice = choices.emplace_back(Choice{place});
      for (size_t i = 0; i < best[stage].size(); ++i) {
        const Choice& before = best[stage][i];
        if (before.place >= place) continue;
        // The eighth power ranks by the slowest stage, and still balances the others. Weighted by
        // the stages' speeds, the sum is least where their times are equal.
        double power = StageSeconds(costs, stages, stage, {before.place, place});
        for (int squarings = 0; squarings < 3; ++squarings) power *= power;
        power /= static_cast<double>(stages[stage].rows);
        if (before.penalty + power < choice.penalty) choice = {place, before.penalty + power, i};
      }
    }
    best.push_back(std::move(choices));
  }
  std::vector<Interval> runs(stages.size());
  size_t chosen = 0;
  for (size_t stage = stages.size(); stage > 0; --stage) {
    const Choice& choice = best[stage][chosen];
    chosen = choice.previous;
    runs[stage - 1] = {best[stage - 1][chosen].place, choice.place};
  }
  return runs;
}

}  // namespace pipeshard
