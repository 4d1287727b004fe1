// The options that were chosen for one kind of mesh, and what any run of them costs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "pipeshard/compiler/sharding/prices.h"

namespace pipeshard {

struct ShardedChain {
  // For one place of the chain.
  struct Totals {
    Price before;                // Of all links before it.
    double crossing_bytes = 0;   // What a device has of the values that cross it,
    double crossing_volume = 0;  // and their size, for one microbatch.
    double gather_seconds = 0;   // To make their replicas from one copy.
    // What a device has of the inputs of all layers that begin before it.
    double layer_input_bytes = 0;
  };
  // The links between these places copy a weight or its gradient for a while.
  struct Copying {
    Interval places;
    double bytes = 0;
  };

  double CopiedBytes(Interval between) const {
    for (const auto& [own, bytes] : copyings) {
      if (own.begin < between.end && between.begin < own.end) return bytes;
    }
    return 0;
  }

  // A run's first weights get their gradients last. This is how long their sums outlast its
  // backward pass.
  double LateSeconds(Interval between) const {
    constexpr int64_t kFirstPlaces = 3;
    const Price& start = places[between.begin].before;
    double seconds = 0;
    for (int64_t place = between.begin; place < std::min(between.end, between.begin + kFirstPlaces);
         ++place) {
      const Price& before = places[place].before;
      const double beside =
          before.backward + before.weight_gradient - start.backward - start.weight_gradient;
      seconds =
          std::max(seconds, places[place + 1].before.overlapping - start.overlapping - beside);
    }
    return seconds;
  }

  MeshSetting setting;
  std::vector<int> options;  // By link.
  std::vector<Totals> places;
  std::vector<Copying> copyings;     // The largest first.
  std::map<WeightUse, int> weights;  // With how many links have each.
  int communicators = 0;             // Inside the mesh.
  // Of its products, the most devices that split the batch, and whether any splits something else.
  int row_devices = 1;
  bool splits_only_rows = true;
  std::vector<std::string> axis_names;
};

}  // namespace pipeshard
