#include "pipeshard/compiler/search/stage_costs.h"

#include "pipeshard/plan/cost/link_cost.h"

#include <algorithm>

namespace pipeshard {

StageCosts::StageCosts(const Chain& chain, std::optional<Recompute> recompute)
    : recompute_(recompute) {
  for (int place = 0; place < std::ssize(chain.places); ++place) {
    if (std::ranges::binary_search(chain.layers, chain.places[place]))
      layer_places_.push_back(place);
    layer_of_.push_back(static_cast<int>(layer_places_.size()) - 1);
  }
}

StageFit StageCosts::FitWith(const StageSlot& slot, int begin, int recomputed_end, int end) const {
  const std::vector<ShardedChain::Totals>& places = slot.sharding->places;
  const auto saved = [&](int from, int to) {
    return places[to].before.saved_bytes - places[from].before.saved_bytes;
  };
  StageFit fit = {places[end].before, recomputed_end};
  fit.price.Add(places[begin].before, -1);
  fit.price.backward += places[recomputed_end].before.forward - places[begin].before.forward;

  const bool begins_inside = recomputed_end > begin && layer_places_[layer_of_[begin]] != begin;
  const double checkpoints = places[recomputed_end].layer_input_bytes -
                             places[begin].layer_input_bytes +
                             (begins_inside ? places[begin].crossing_bytes : 0);
  const Holding& holding = slot.holding;
  const double kept_late =
      places[end].before.late_saved_bytes - places[recomputed_end].before.late_saved_bytes;
  const double deferred = fit.price.late_gradient_bytes + fit.price.late_saved_bytes - kept_late;
  const double remade =
      holding.backward_to_last > 0
          ? 0
          : places[end].before.remade_bytes - places[recomputed_end].before.remade_bytes;
  const double held =
      holding.forward_to_backward * (saved(recomputed_end, end) - kept_late - remade) +
      holding.forward_to_last * (kept_late + checkpoints) + holding.backward_to_last * deferred;
  // A backward pass works on the gradients of one layer at a time, and on its values if they were
  // dropped.
  const int layers = layer_of_[end - 1] - layer_of_[begin] + 1;
  const double layer = std::max(saved(begin, end) / layers,
                                saved(std::max(layer_places_[layer_of_[end - 1]], begin), end));
  fit.working_bytes =
      layer * (recomputed_end > begin ? 1.5 : 0.6) + slot.sharding->CopiedBytes({begin, end});
  const double in_flight = 3 * (places[begin].crossing_bytes + places[end].crossing_bytes);
  fit.bytes = slot.other_bytes + fit.price.state_bytes + held + fit.working_bytes + in_flight;
  return fit;
}

StageFit StageCosts::Fit(const StageSlot& slot, int begin, int end) const {
  const StageFit least_work =
      FitWith(slot, begin, recompute_ == Recompute::kAll ? end : begin, end);
  if (recompute_ || slot.byte_limit == 0 || least_work.bytes <= slot.byte_limit) return least_work;
  StageFit fit = FitWith(slot, begin, end, end);
  if (fit.bytes > slot.byte_limit) return fit.bytes < least_work.bytes ? fit : least_work;
  for (int low = layer_of_[begin] + 1, high = layer_of_[end - 1]; low <= high;) {
    const int middle = (low + high) / 2;
    const StageFit attempt = FitWith(slot, begin, layer_places_[middle], end);
    if (attempt.bytes <= slot.byte_limit) {
      fit = attempt;
      high = middle - 1;
    } else {
      low = middle + 1;
    }
  }
  return fit;
}

double StageCosts::TransferSeconds(const StageSlot& slot, int place, double copies) {
  const ShardedChain::Totals& cut = slot.sharding->places[place];
  const CutLink& link = slot.from_before;
  // Each replica gets its own copy, or they get one together and gather it.
  const double to_each =
      link.Seconds(copies * cut.crossing_bytes,
                   copies * cut.crossing_bytes * slot.sharding->setting.grid.devices());
  return std::min(to_each, link.Seconds(copies * cut.crossing_bytes, copies * cut.crossing_volume) +
                               cut.gather_seconds);
}

double CutLink::Seconds(double device_bytes, double all_bytes) const {
  if (cluster == nullptr) return 0;
  return TransferSeconds(*cluster, {.inside_bytes = device_bytes,
                                    .between_bytes = hosts > 0 ? all_bytes / hosts : 0,
                                    .leaves_hosts = hosts > 0});
}

}  // namespace pipeshard
